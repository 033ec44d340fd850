"""A client for a command: of the server that the user names, or else of a private one."""

import argparse
import os
import secrets
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from twinlens.cli.flags import MODEL_SETTINGS, add_setting_flags, flag, given_settings
from twinlens.model.spec import TOWERS, Tower
from twinlens.pipeline.settings import variable
from twinlens.runtime.local import local_server
from twinlens.wire.errors import Code, ServiceError

if TYPE_CHECKING:
    from twinlens.client import Client

# Exported for the user's own server, these would make the private one unreachable.
_NOT_INHERITED = {variable(name) for name in ("tls_cert", "tls_key", "stage")}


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
    with local_server(arguments, env=env) as server:
        yield server.grpc
