"""`twinlens embed`: write the vectors of files, folders and lines of text."""

import argparse
from contextlib import closing
from pathlib import Path

from twinlens.cli.connect import add_server_flags, connect
from twinlens.cli.encoding import encode, origin_of
from twinlens.cli.output import open_output
from twinlens.cli.sources import add_literal_flag, gather, require_path
from twinlens.cli.terminal import SOME_UNREADABLE, Troubles, counted, say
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
    add_literal_flag(parser)
    add_server_flags(parser)
    parser.epilog = f"The exit status is {SOME_UNREADABLE} if some inputs could not be read."


def run(parsed: argparse.Namespace) -> int:
    for name in parsed.paths:
        require_path(name)
    troubles = Troubles()
    with open_output(parsed.output) as output, gather(troubles) as sources:
        for name in parsed.paths:
            sources.add_path(name, literal=parsed.literal)
        sources.report()
        if not sources:
            raise ServiceError(Code.INVALID, "found no image or text to encode")
        unchanged = sources.drop(output.has)

        new = 0
        try:
            with connect(parsed, sorted(sources.towers)) as client:
                output.begin(origin_of(client.info()))
                with closing(encode(client, sources, troubles)) as vectors:
                    for entry, vector in vectors:
                        output.add(entry, vector)
                        new += 1
            total = output.finish()
        except KeyboardInterrupt:
            say("interrupted: run the same command to go on from here")
            raise

    if total:
        parts = {"new": new, "done before": unchanged, "others kept": total - new - unchanged}
        detail = ", ".join(f"{count:,} {what}" for what, count in parts.items() if count)
        say(f"{parsed.output} holds {counted(total, 'vector')}: {detail}")
    status = troubles.sum_up()
    if not total:
        say(f"{parsed.output} was not written")
    return status
