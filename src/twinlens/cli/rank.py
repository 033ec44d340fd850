"""`twinlens rank`: rank photos by a phrase, or labels for a photo."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

import twinlens
from twinlens.cli.connect import add_server_flags, connect
from twinlens.cli.rank_arguments import TEXT_PREFIX, Words, is_saved_output, read_candidates, read_query
from twinlens.cli.terminal import SOME_UNREADABLE, PrintedReport, inert, say
from twinlens.collection.npz import Origin, Saved
from twinlens.collection.ranking import Candidates
from twinlens.collection.sources import gather
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.items import Modality
from twinlens.wire.scoring import Scores, pair_bias, score

_TABLE_ROWS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("query", metavar="QUERY", help="A phrase or an image.")
    parser.add_argument(
        "candidates",
        nargs="+",
        metavar="CANDIDATE",
        help="A label, an image, a folder, a .txt file with an item on each line, or an output of `twinlens embed`.",
    )
    parser.add_argument(
        "--top", type=_positive, metavar="N", help=f"Show the best N. [{_TABLE_ROWS}; all with --json]"
    )
    parser.add_argument("--json", action="store_true", help="Print JSON in place of a table.")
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
            rows, cosines = candidates.compare(asked.vector, sources.encode(client, digests=False))

    scores = score(cosines, info.logit_scale, pair_bias(kind, kinds, info.logit_bias))
    top = parsed.top or (None if parsed.json else _TABLE_ROWS)
    results = [_result(candidates, rows[index], scores, index) for index in scores.best_first[:top]]
    if parsed.json:
        _print(
            json.dumps({"model": info.model, "fingerprint": info.fingerprint, "results": results}, indent=2)
        )
    elif results:
        # The softmax's scale is trained on images against texts. For two of a kind, all but the nearest get 0.
        _print(_table(results, ["cosine"] if kind in kinds else ["score", "cosine", "sigmoid"]))
    if not parsed.top and len(results) < len(rows):
        say(f"the best {len(results)} of {len(rows):,}; --top shows more")
    return report.sum_up()


def _result(candidates: Candidates, row: int, scores: Scores, index: int) -> dict[str, Any]:
    return {
        "name": candidates.names[row],
        "path": candidates.paths[row] or None,
        "score": float(scores.softmax[index]),
        "cosine": float(scores.cosine[index]),
        "sigmoid": None if scores.sigmoid is None else float(scores.sigmoid[index]),
    }


def _table(results: list[dict[str, Any]], wanted: list[str]) -> str:
    """The name comes last, so that it is never cut and its width does not matter."""
    columns = [name for name in wanted if results[0][name] is not None]
    lines = ["  ".join([*(f"{name:>7}" for name in columns), "name"])]
    lines += [
        "  ".join([*(f"{each[name]:7.4f}" for name in columns), inert(each["name"])]) for each in results
    ]
    return "\n".join(lines)


def _print(text: str) -> None:
    try:
        sys.stdout.buffer.write(f"{text}\n".encode(sys.stdout.encoding, "backslashreplace"))
        sys.stdout.flush()
    except OSError as error:
        # Python would try to flush the rest again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        # A reader such as `head` may stop early.
        if not isinstance(error, BrokenPipeError):
            raise ServiceError(Code.SETUP, f"cannot write the ranking: {error.strerror}") from None


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("must be a whole number, at least 1")
    return int(text)
