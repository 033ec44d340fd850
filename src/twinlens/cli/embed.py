"""`twinlens embed`: write the vectors of files, folders and lines of text."""

import argparse
import os
from contextlib import closing
from pathlib import Path

from twinlens.cli.connect import add_server_flags, connect
from twinlens.cli.terminal import SOME_UNREADABLE, PrintedReport, counted, say
from twinlens.collection.lists import STANDARD_INPUT
from twinlens.collection.npz import Origin
from twinlens.collection.output import open_output
from twinlens.collection.sources import gather
from twinlens.wire.errors import Code, ServiceError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="+",
        metavar="PATH",
        help="An image, a folder, or a .txt file (- for standard input) with a text or an image's path on each line.",
    )
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        type=Path,
        metavar="OUT.npz",
        help="A NumPy archive. If an earlier run wrote it, only what is new or changed is encoded.",
    )
    parser.add_argument("--literal", action="store_true", help="Take every line of a list as a text.")
    add_server_flags(parser)
    parser.epilog = f"The exit status is {SOME_UNREADABLE} if some inputs could not be read."


def run(parsed: argparse.Namespace) -> int:
    for name in parsed.paths:
        try:
            if name != STANDARD_INPUT:
                os.lstat(name)
        except OSError as error:
            raise ServiceError(Code.NOT_FOUND, f"cannot read {name}: {error.strerror}") from None
    report = PrintedReport()
    with open_output(parsed.output) as output, gather(report) as sources:
        for name in parsed.paths:
            sources.add_path(name, literal=parsed.literal)
        report.left_out(sources.skipped, sources.repeats)
        if not sources:
            raise ServiceError(Code.INVALID, "found no image or text to encode")
        unchanged = sources.drop(output.changes.reuse)
        for folder in sources.folders:
            output.changes.drop_missing(folder)

        new = 0
        try:
            with connect(parsed, sorted(sources.kinds)) as client:
                output.begin(Origin.of(client.info()))
                with closing(sources.encode(client, digests=True)) as vectors:
                    for entry, vector in vectors:
                        output.add(entry, vector)
                        new += 1
            total = output.finish()
        except KeyboardInterrupt:
            say("interrupted: run the same command to go on from here")
            raise

    for folder, count in output.changes.kept.items():
        say(
            f"kept {counted(count, 'vector')} of {folder}, which is empty: remove it if it is no unmounted disk"
        )
    if output.changes.dropped:
        say(f"dropped {counted(output.changes.dropped, 'vector')} of files that are gone")
    if total:
        parts = {"new": new, "done before": unchanged, "others kept": total - new - unchanged}
        detail = ", ".join(f"{count:,} {what}" for what, count in parts.items() if count)
        say(f"{parsed.output} holds {counted(total, 'vector')}: {detail}")
    status = report.sum_up()
    if not output.changes.any and not total:
        say(f"{parsed.output} was not written")
    return status
