"""`twinlens duplicates`: list the copies among a folder's photos."""

import argparse
from contextlib import closing

from twinlens.cli.connect import add_server_flags
from twinlens.cli.folder import open_library, update
from twinlens.cli.printing import print_json, print_text
from twinlens.cli.terminal import SOME_UNREADABLE, Bar, PrintedReport, counted, inert, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="Nothing in it is changed or deleted.")
    parser.add_argument("--json", action="store_true", help='Print {"groups": [[path, ...], ...]}.')
    add_server_flags(parser)
    parser.epilog = (
        "It takes the flags of `twinlens search`, but runs no model, so only --cache-dir matters. "
        f"The exit status is {SOME_UNREADABLE} if some photos could not be read."
    )


def run(parsed: argparse.Namespace) -> int:
    report = PrintedReport()
    with open_library(parsed) as library, closing(Bar()) as bar:
        update(library, parsed.folder, report, encode=False)
        groups = library.duplicates(bar.show)
    if parsed.json:
        print_json({"groups": [[picture.path for picture in group] for group in groups]})
    elif groups:
        print_text("\n\n".join("\n  ".join(inert(picture.name) for picture in group) for group in groups))
    spare = sum(len(group) - 1 for group in groups)
    say(f"{counted(len(library), 'photo')}, {counted(len(groups), 'group')}, {counted(spare, 'duplicate')}")
    return report.sum_up()
