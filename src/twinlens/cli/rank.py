"""`twinlens rank`: rank photos by a phrase, or labels for a photo."""

import argparse
from pathlib import Path

import twinlens
from twinlens.cli.connect import add_server_flags, connect
from twinlens.cli.printing import add_ranking_flags, print_ranking
from twinlens.cli.rank_arguments import TEXT_PREFIX, Words, is_saved_output, read_candidates, read_query
from twinlens.cli.terminal import SOME_UNREADABLE, PrintedReport
from twinlens.collection.npz import Origin, Saved
from twinlens.collection.ranking import Candidates
from twinlens.collection.sources import gather
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.items import Modality
from twinlens.wire.scoring import pair_bias, score


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("query", metavar="QUERY", help="A phrase or an image.")
    parser.add_argument(
        "candidates",
        nargs="+",
        metavar="CANDIDATE",
        help="A label, an image, a folder, a .txt file with an item on each line, or an output of `twinlens embed`.",
    )
    add_ranking_flags(parser)
    parser.add_argument("--only", choices=["images", "texts"], help="Rank just the candidates of this kind.")
    parser.add_argument("--literal", action="store_true", help="Take every line of a list as a text.")
    add_server_flags(parser)
    parser.epilog = (
        f"Write {TEXT_PREFIX} before words that could be taken for a path. "
        f"The exit status is {SOME_UNREADABLE} if some candidates could not be read."
    )


def run(parsed: argparse.Namespace) -> int:
    query = read_query(parsed.query)
    kind: Modality = "text" if isinstance(query, Words) else "image"
    only = parsed.only and parsed.only.removesuffix("s")
    report = PrintedReport()
    saved = []
    with gather(report) as sources:
        for candidate in read_candidates(parsed.candidates, query):
            if isinstance(candidate, Words):
                sources.add_text(candidate)
            elif is_saved_output(candidate):
                saved.append(Saved(Path(candidate)))
            else:
                sources.add_path(candidate, literal=parsed.literal)
        report.left_out(sources.skipped, sources.repeats)
        if only:
            sources.drop(lambda entry: entry.kind != only)
            sources.kinds &= {only}
        candidates = Candidates(saved, only)
        if not (kinds := sources.kinds | candidates.stored_kinds):
            raise ServiceError(Code.INVALID, f"found no {only or 'image or text'} to rank")
        try:
            pair_bias(kind, kinds, None)
        except ServiceError as error:
            raise ServiceError(error.code, f"{error}, with --only images or --only texts") from None

        with connect(parsed, sorted({kind, *sources.kinds})) as client:
            info = client.info()
            for each in saved:
                each.origin.require(Origin.of(info), each.path)
            (asked,) = client.stream(twinlens.Text(query) if kind == "text" else Path(query))
            if asked.vector is None:
                raise ServiceError(Code.INVALID, f"the query: {asked.error}")
            if asked.truncated:
                report.was_cut(query)
            rows, cosines = candidates.compare(asked.vector, sources.encode(client))

    scores = score(cosines, info.logit_scale, pair_bias(kind, kinds, info.logit_bias))
    print_ranking(parsed, info, scores, lambda index: candidates.named(rows[index]), len(rows), kind in kinds)
    return report.sum_up()
