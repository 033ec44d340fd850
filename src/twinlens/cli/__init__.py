"""The `twinlens` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import gc
import importlib
import os
import sys
from collections.abc import Sequence

from twinlens.cli.terminal import say
from twinlens.system.logs import log_to_stderr
from twinlens.wire.errors import ServiceError

_COMMANDS = {
    "serve": "run the server",
    "build": "download and build a model ahead of time",
    "embed": "write the vectors of files, folders, lines of text and data sets",
    "rank": "rank photos by a phrase, or labels for a photo",
    "search": "search a folder of photos by a phrase or a photo",
    "duplicates": "list the copies among a folder's photos",
    "browse": "open a page to search a folder of photos in",
    "classify": "give each photo its best labels",
    "export": "turn a checkpoint into a folder that serves without torch",
    "doctor": "list each back end as usable or not",
    "bench": "time a server",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    # NumPy would start a spinning thread for every core in every process, to compete with the encoders.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")

    if "serve" not in arguments[:1]:
        # Imports and long lists of files make many objects and little garbage.
        gc.set_threshold(100_000)

    parser = argparse.ArgumentParser(prog="twinlens", description="Image and text vectors, and reranking.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        # Only the chosen command is imported, so that none pays for another's libraries.
        if name in arguments[:1]:
            module = importlib.import_module(f"twinlens.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    parsed = parser.parse_args(arguments)

    log_to_stderr()
    try:
        return parsed.run(parsed)
    except ServiceError as error:
        say(f"twinlens: {error}")
        return 1
    except KeyboardInterrupt:
        return 130


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(version("twinlens"))
        parser.exit()
