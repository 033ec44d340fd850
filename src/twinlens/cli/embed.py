"""`twinlens embed`: write the vectors of files, folders, lines of text and data sets."""

import argparse
import os
from contextlib import closing
from pathlib import Path

from twinlens.cli.connect import add_server_flags, connect
from twinlens.cli.terminal import SOME_UNREADABLE, PrintedReport, counted, say
from twinlens.collection.columns import Columns
from twinlens.collection.lists import STANDARD_INPUT
from twinlens.collection.npz import Origin
from twinlens.collection.output import open_output
from twinlens.collection.rows import encode
from twinlens.collection.sources import gather
from twinlens.collection.work import Work
from twinlens.wire.errors import Code, ServiceError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="+",
        metavar="INPUT",
        help="An image, a folder, a .txt file (- for standard input) with a text or an image's path on each line, "
        "or a table: Parquet, WebDataset .tar, JSON Lines, CSV, or a folder of these.",
    )
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        type=Path,
        metavar="OUT",
        help="OUT.npz or OUT.parquet. If an earlier run wrote it, only what is new or changed is encoded.",
    )
    parser.add_argument("--literal", action="store_true", help="Take every line of a list as a text.")
    for role in Columns._fields:
        parser.add_argument(f"--{role}-column", metavar="C", help=f"A table's {role}s, or '' for none.")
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
    given = Columns(parsed.image_column, parsed.text_column, parsed.id_column)
    with open_output(parsed.output) as output, gather(report, keep_failures=output.has_rows) as sources:
        work = Work(sources, output, report)
        work.add(parsed.paths, given, literal=parsed.literal)
        report.left_out(sources.skipped, sources.repeats)
        for columns in dict.fromkeys(table.columns for table in work.tables):
            say(
                "columns: "
                + ", ".join(f"{role} {name!r}" for role, name in columns._asdict().items() if name)
            )
        if not sources and not work.tables:
            raise ServiceError(Code.INVALID, "found no image or text to encode")

        new = 0
        try:
            unchanged, left = work.compare()
            with connect(parsed, sorted(work.kinds)) as client:
                output.begin(Origin.of(client.info()), work.kinds)
                with closing(encode(client, work.rows(), report)) as outcomes:
                    for entry, outcome in report.progress(outcomes, left) if left else ():
                        output.add(entry, outcome)
                        new += not outcome.error
            total = output.finish()
        except KeyboardInterrupt:
            say("interrupted: run the same command to go on from here")
            raise

    noun = "row" if output.has_rows else "vector"
    for folder, count in output.changes.kept.items():
        say(f"kept {counted(count, noun)} of {folder}, which is empty: remove it if it is no unmounted disk")
    if output.changes.dropped:
        say(
            f"dropped {counted(output.changes.dropped, noun)} of {'inputs' if work.tables else 'files'} that are gone"
        )
    if total:
        parts = {"new": new, "done before": unchanged, "failed": output.failed}
        parts["others kept"] = total - sum(parts.values())
        detail = ", ".join(f"{count:,} {what}" for what, count in parts.items() if count)
        say(f"{parsed.output} holds {counted(total, noun)}: {detail}")
    status = report.sum_up()
    if not output.changes.any and not total:
        say(f"{parsed.output} was not written")
    return status
