"""What the commands that take a folder of photos have in common."""

import argparse
from contextlib import closing
from functools import partial
from pathlib import Path

from twinlens.cli.connect import connect
from twinlens.cli.flags import given_settings
from twinlens.cli.terminal import Bar, PrintedReport, say
from twinlens.collection.library import Library
from twinlens.pipeline.settings import ModelSettings, from_variables
from twinlens.wire.errors import Code, ServiceError


def open_library(parsed: argparse.Namespace) -> closing[Library]:
    """Of `parsed.folder`. With a server, --cache-dir only says where the index is."""
    if not parsed.folder:  # an unset variable, which would mean the current folder
        raise ServiceError(Code.INVALID, "an argument is empty")
    cache_dir = ModelSettings.among(from_variables() | given_settings(parsed)).cache_dir
    flags = {name: value for name, value in vars(parsed).items() if name != "cache_dir" or not parsed.server}
    return closing(Library(Path(parsed.folder), cache_dir, partial(connect, argparse.Namespace(**flags))))


def update(library: Library, folder: str, report: PrintedReport, *, encode: bool) -> None:
    try:
        with closing(Bar()) as bar:
            library.update(bar.show, report.cannot_read, encode=encode)
    except KeyboardInterrupt:
        say("interrupted: run the same command to go on from here")
        raise
    if not library:
        raise ServiceError(Code.INVALID, f"found no photo that can be read in {folder}")
