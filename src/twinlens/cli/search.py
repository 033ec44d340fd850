"""`twinlens search`: search a folder of photos by a phrase or a photo."""

import argparse
import os
from pathlib import Path

from twinlens.cli.connect import add_server_flags
from twinlens.cli.folder import open_library, update
from twinlens.cli.printing import add_ranking_flags, print_bytes, print_ranking, rows_wanted
from twinlens.cli.rank_arguments import TEXT_PREFIX, Words, read_query
from twinlens.cli.terminal import SOME_UNREADABLE, PrintedReport, say
from twinlens.wire.scoring import score

# The softmax is over this many of the best, so that it need not read every vector.
_SCORED = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("query", metavar="QUERY", help="A phrase or a photo.")
    parser.add_argument("folder", metavar="FOLDER", help="What is new or changed in it is indexed first.")
    for flag, verb in (("--plus", "Add"), ("--minus", "Take away")):
        text = f"{verb} a phrase or a photo. May be repeated."
        parser.add_argument(flag, action="append", default=[], metavar="Q", help=text)
    formats = add_ranking_flags(parser)
    formats.add_argument("--paths", action="store_true", help="Print only absolute paths, one a line.")
    add_server_flags(parser)
    parser.epilog = (
        f"Write {TEXT_PREFIX} before words that could be taken for a path. "
        f"The exit status is {SOME_UNREADABLE} if some photos could not be read."
    )


def run(parsed: argparse.Namespace) -> int:
    query, plus, minus = _read(parsed.query), [*map(_read, parsed.plus)], [*map(_read, parsed.minus)]
    report = PrintedReport()
    with open_library(parsed) as library:
        # First, so that a bad query does not wait for the indexing.
        vector = library.vector(query, plus, minus, report.was_cut)
        update(library, parsed.folder, report, encode=True)
        info, total = library.info(), len(library)
        wanted = rows_wanted(parsed, total)
        matches = library.search(vector, wanted if parsed.paths else max(wanted, _SCORED))

    if parsed.paths:
        for picture, _ in matches:
            # Its second line could be taken for another file.
            if "\n" in picture.path:
                say(f"left out {picture.name}, whose path has a line break: --json gives it")
            else:
                print_bytes(os.fsencode(f"{picture.path}\n"))
    else:
        # The model's scale and bias are trained on one phrase against a photo.
        is_phrase = isinstance(query, str) and not plus and not minus
        cosines = [cosine for _, cosine in matches]
        scores = score(cosines, info.logit_scale, info.logit_bias if is_phrase else None)
        print_ranking(parsed, info, scores, lambda index: matches[index][0][1:], total, not is_phrase)
    return report.sum_up()


def _read(argument: str) -> str | Path:
    return query if isinstance(query := read_query(argument), Words) else Path(query)
