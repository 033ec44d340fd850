"""A client for a command: of the server that the user names, or else of a private one."""

import argparse
import os
import secrets
import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, TYPE_CHECKING, Any

from twinlens.cli.flags import MODEL_SETTINGS, add_setting_flags, flag, given_settings
from twinlens.errors import Code, ServiceError
from twinlens.local import local_server
from twinlens.model.spec import TOWERS, Tower
from twinlens.settings import variable

if TYPE_CHECKING:
    from twinlens.client import Client

# Exported for the user's own server, these would make the private one unreachable.
_NOT_INHERITED = {variable(name) for name in ("tls_cert", "tls_key", "stage")}
_LAST_WORDS = "twinlens: "
# The server gets a Ctrl-C too, and may say so before this process has seen it.
_AFTER_CTRL_C = "finishing the accepted requests\n"


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    remote = parser.add_argument_group("with a running server")
    remote.add_argument(
        "--server",
        default=os.environ.get(variable("server")),
        help="grpc://host:port, or grpcs:// for TLS. [TWINLENS_SERVER]",
    )
    remote.add_argument("--api-key", help="Prefer TWINLENS_API_KEY: other users can see flags.")
    remote.add_argument("--ca-file", help="The PEM certificate of a private authority. [TWINLENS_CA_FILE]")
    add_setting_flags(parser, MODEL_SETTINGS)


@contextmanager
def connect(parsed: argparse.Namespace, towers: Collection[Tower] = TOWERS) -> Iterator["Client"]:
    """A private server loads only `towers`."""
    settings = {name: value for name, value in given_settings(parsed).items() if name in MODEL_SETTINGS}
    if parsed.server and settings:
        flags = ", ".join(map(flag, settings))
        raise ServiceError(
            Code.SETUP,
            f"{flags} cannot change a running server: leave out either that or --server (TWINLENS_SERVER)",
        )
    if parsed.ca_file and not (parsed.server or "").startswith("grpcs://"):
        raise ServiceError(Code.SETUP, "--ca-file needs a --server that starts with grpcs://")

    server, key = parsed.server, parsed.api_key
    ca_file = parsed.ca_file or os.environ.get(variable("ca_file"))
    with ExitStack() as stack:
        if not server:
            # The key keeps the machine's other users out.
            key = secrets.token_hex()
            server = stack.enter_context(_private_server({"towers": ",".join(towers)} | settings, key))

        from twinlens.client import Client

        try:
            client = Client(server, api_key=key, ca_file=ca_file)
        except OSError as error:
            raise ServiceError(Code.SETUP, f"cannot read {ca_file}: {error.strerror}") from None
        yield stack.enter_context(client)


@contextmanager
def _private_server(settings: dict[str, Any], key: str) -> Iterator[str]:
    arguments = [f"{flag(name)}={value}" for name, value in settings.items()]
    env = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    env[variable("api_key")] = key
    with ExitStack() as stack:
        relay = stack.enter_context(_Relay())
        try:
            server = stack.enter_context(local_server(arguments, env=env, stderr=relay.pipe))
        except ServiceError as error:
            stack.close()
            raise ServiceError(error.code, relay.cause or error.message) from None
        try:
            yield server.grpc
        finally:
            # What a server says as it is stopped is no news.
            relay.muted = True


class _Relay:
    """Passes on the server's log, but holds back the cause of its failure, for the command to give once."""

    def __init__(self) -> None:
        self.cause: str | None = None
        self.muted = False
        reading, writing = os.pipe()
        self.pipe = os.fdopen(writing, "wb")
        log = os.fdopen(reading, errors="replace", newline="")
        self._thread = threading.Thread(target=self._pass_on, args=(log,), daemon=True)

    def __enter__(self) -> "_Relay":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.pipe.close()
        self._thread.join()

    def _pass_on(self, log: IO[str]) -> None:
        with log:
            for line in log:
                if line.startswith(_LAST_WORDS):
                    self.cause = line.removeprefix(_LAST_WORDS).strip()
                elif not (self.muted or line.endswith(_AFTER_CTRL_C)):
                    print(line, end="", file=sys.stderr, flush=True)
