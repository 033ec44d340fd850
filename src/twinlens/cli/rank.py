"""`twinlens rank`: rank photos by a phrase, or labels for a photo."""

import argparse
import json
import os
import sys
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import twinlens
from twinlens.cli.connect import add_server_flags, connect
from twinlens.cli.encoding import encode, origin_of
from twinlens.cli.sources import add_literal_flag, gather
from twinlens.cli.terminal import SOME_UNREADABLE, Troubles, inert, say
from twinlens.cli.words import TEXT_PREFIX, Words, is_saved_output, read_candidates, read_query
from twinlens.collection.npz import Entry, Saved
from twinlens.model.spec import Tower
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.scoring import Scores, score

if TYPE_CHECKING:
    from twinlens.client import Client
    from twinlens.client.results import Vector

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
    add_literal_flag(parser)
    add_server_flags(parser)
    parser.epilog = (
        f"Write {TEXT_PREFIX} before words that could be taken for a path. "
        f"The exit status is {SOME_UNREADABLE} if some candidates could not be read."
    )


def run(parsed: argparse.Namespace) -> int:
    query = read_query(parsed.query)
    troubles = Troubles()
    saved = []
    with gather(troubles) as sources:
        for candidate in read_candidates(parsed.candidates, query):
            if isinstance(candidate, Words):
                sources.add_text(candidate)
            elif is_saved_output(candidate):
                saved.append(Saved(Path(candidate)))
            else:
                sources.add_path(candidate, literal=parsed.literal)
        sources.report()
        if not sources and not saved:
            raise ServiceError(Code.INVALID, "found no image or text to rank")

        tower: Tower = "text" if isinstance(query, Words) else "image"
        with connect(parsed, sorted({tower, *sources.towers})) as client:
            info = client.info()
            for each in saved:
                each.origin.require(origin_of(info), each.path)
            target = _encode_query(client, query, troubles)
            stored = (zip(each.entries(), each.vectors(), strict=True) for each in saved)
            # An item that is given twice counts once, with its latest vector.
            found = {
                entry.key: (entry, float(vector @ target))
                for entry, vector in chain(*stored, encode(client, sources, troubles))
            }

    scores = score([cosine for _, cosine in found.values()], info.logit_scale, info.logit_bias)
    entries = [entry for entry, _ in found.values()]
    top = parsed.top or (None if parsed.json else _TABLE_ROWS)
    results = [_result(entries[index], scores, index) for index in scores.best_first[:top]]
    if parsed.json:
        _print(
            json.dumps({"model": info.model, "fingerprint": info.fingerprint, "results": results}, indent=2)
        )
    elif results:
        _print(_table(results))
    if not parsed.top and len(results) < len(entries):
        say(f"the best {len(results)} of {len(entries):,}; --top shows more")
    return troubles.sum_up()


def _encode_query(client: "Client", query: str, troubles: Troubles) -> "Vector":
    (embedding,) = client.stream(twinlens.Text(query) if isinstance(query, Words) else Path(query))
    if embedding.vector is None:
        raise ServiceError(Code.INVALID, inert(f"the query: {embedding.error}"))
    if embedding.truncated:
        troubles.was_cut(query)
    return embedding.vector


def _result(entry: Entry, scores: Scores, index: int) -> dict[str, Any]:
    return {
        "name": entry.name,
        "path": entry.path or None,
        "score": float(scores.softmax[index]),
        "cosine": float(scores.cosine[index]),
        "sigmoid": None if scores.sigmoid is None else float(scores.sigmoid[index]),
    }


def _table(results: list[dict[str, Any]]) -> str:
    """The name comes last, so that it is never cut and its width does not matter."""
    columns = [name for name in ("score", "cosine", "sigmoid") if results[0][name] is not None]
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
