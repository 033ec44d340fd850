import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

import pytest

COMMIT = "c" * 40


@pytest.fixture
def fake_hub(monkeypatch, tmp_path):
    """The hub's API on loopback, for the real client. `repositories` maps each id to a folder."""
    from huggingface_hub import constants

    hub = SimpleNamespace(repositories={}, fetched=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            pattern = r"(?:/api/models)?/([^/]+/[^/?]+)(?:/resolve/\w+/([^?]+))?.*"
            repository, name = re.fullmatch(pattern, unquote(self.path)).groups()
            folder = hub.repositories.get(repository)
            if folder is None:
                return self.reply(404, b"{}", "RepoNotFound")
            if name is None:
                files = [{"rfilename": str(p.relative_to(folder))} for p in folder.rglob("*") if p.is_file()]
                return self.reply(
                    200, json.dumps({"id": repository, "sha": COMMIT, "siblings": files}).encode()
                )
            if not (folder / name).is_file():
                return self.reply(404, b"{}", "EntryNotFound")
            if self.command == "GET":
                hub.fetched.append(name)
            return self.reply(200, (folder / name).read_bytes())

        do_HEAD = do_GET

        def reply(self, status, body, error=""):
            self.send_response(status)
            etag = hashlib.sha256(body).hexdigest()
            headers = {
                "Content-Length": len(body),
                "ETag": etag,
                "X-Repo-Commit": COMMIT,
                "X-Error-Code": error,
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
