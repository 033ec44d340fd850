import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

import pytest


@pytest.fixture
def fake_hub(monkeypatch, tmp_path):
    """The hub's API on loopback, for the real client. `repositories` maps each id, or ID@REV, to a folder.

    The next requests get the statuses in `failures`.
    """
    from huggingface_hub import constants

    hub = SimpleNamespace(repositories={}, fetched=[], failures=[])

    def commit_of(folder):
        return hashlib.sha1(bytes(folder)).hexdigest()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            pattern = r"(?:/api/models)?/([^/]+/[^/?]+)(?:/(?:resolve|revision)/([^/?]+)(?:/([^?]+))?)?.*"
            repository, revision, name = (
                part and unquote(part) for part in re.fullmatch(pattern, self.path).groups()
            )
            self.commit = ""
            if hub.failures:
                return self.reply(hub.failures.pop(0), b"{}")
            if repository not in hub.repositories:
                return self.reply(401, b"{}", "RepoNotFound")
            revisions = {
                key.partition("@")[2] or "main": f
                for key, f in hub.repositories.items()
                if key.partition("@")[0] == repository
            }
            folder = (revisions | {commit_of(f): f for f in revisions.values()}).get(revision or "main")
            if folder is None:
                return self.reply(404, b"{}", "RevisionNotFound")
            self.commit = commit_of(folder)
            if name is None:
                files = [{"rfilename": str(p.relative_to(folder))} for p in folder.rglob("*") if p.is_file()]
                return self.reply(
                    200, json.dumps({"id": repository, "sha": self.commit, "siblings": files}).encode()
                )
            if not (folder / name).is_file():
                return self.reply(404, b"{}", "EntryNotFound")
            if self.command == "GET":
                hub.fetched.append(name)
            return self.reply(200, (folder / name).read_bytes())

        do_HEAD = do_GET

        def reply(self, status, body, error=""):
            self.send_response(status)
            # As on the hub, a small file has git's hash.
            git = hashlib.sha1(b"blob %d\0%b" % (len(body), body))
            etag = (hashlib.sha256(body) if len(body) > 50_000 else git).hexdigest()
            headers = {
                "Content-Length": len(body),
                "ETag": etag,
                "X-Repo-Commit": self.commit,
                "X-Error-Code": error,
                "RateLimit": '"api";r=0;t=0',
            }
            for key, value in headers.items():
                self.send_header(key, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield hub
        server.shutdown()
