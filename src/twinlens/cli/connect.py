"""What a command encodes with: the server that the user names, or else the model in this process."""

import argparse
import os
from collections.abc import Collection
from typing import TYPE_CHECKING

import twinlens
from twinlens.cli.flags import MODEL_SETTINGS, add_setting_flags, flag, given_settings
from twinlens.model.spec import TOWERS, Tower
from twinlens.pipeline.settings import variable
from twinlens.system.allocator import keep_buffers_on_the_heap
from twinlens.system.cpus import usable_cpus
from twinlens.wire.errors import Code, ServiceError

if TYPE_CHECKING:
    from twinlens.client.session import Session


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


def connect(parsed: argparse.Namespace, towers: Collection[Tower] = TOWERS) -> "Session":
    """A model in this process loads only `towers`."""
    settings = {name: value for name, value in given_settings(parsed).items() if name in MODEL_SETTINGS}
    if parsed.ca_file and not (parsed.server or "").startswith("grpcs://"):
        raise ServiceError(Code.SETUP, "--ca-file needs a --server that starts with grpcs://")
    if not parsed.server:
        settings.setdefault("towers", tuple(towers))
        keep_buffers_on_the_heap(usable_cpus())
        return twinlens.load(**settings)

    if flags := ", ".join(flag(name) for name in settings if name not in ("model", "language")):
        raise ServiceError(
            Code.SETUP,
            f"{flags} cannot change a running server: leave out either that or --server (TWINLENS_SERVER)",
        )
    ca_file = parsed.ca_file or os.environ.get(variable("ca_file"))
    language = settings.get("language") or os.environ.get(variable("language"))
    try:
        return twinlens.Client(
            parsed.server,
            model=settings.get("model"),
            language=language,
            api_key=parsed.api_key,
            ca_file=ca_file,
        )
    except OSError as error:
        raise ServiceError(Code.SETUP, f"cannot read {ca_file}: {error.strerror}") from None
