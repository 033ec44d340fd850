"""Results, which go to standard output."""

import argparse
import json
import os
import sys
from collections.abc import Callable
from typing import Any

from twinlens.cli.terminal import inert, say
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.requests import ModelInfo
from twinlens.wire.scoring import Scores

TABLE_ROWS = 20


def add_ranking_flags(parser: argparse.ArgumentParser) -> "argparse._MutuallyExclusiveGroup":
    """Returns the group of the flags that choose a format."""
    parser.add_argument(
        "--top", type=positive, metavar="N", help=f"Show the best N. [{TABLE_ROWS}; all with --json]"
    )
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="Print JSON in place of a table.")
    return formats


def rows_wanted(parsed: argparse.Namespace, total: int) -> int:
    return parsed.top or (total if parsed.json else TABLE_ROWS)


def print_ranking(
    parsed: argparse.Namespace,
    info: ModelInfo,
    scores: Scores,
    named: Callable[[int], tuple[str, str]],
    total: int,
    same_kind: bool,
) -> None:
    """`named` gives the name and path that go with a place in `scores`."""
    best = scores.best_first[: rows_wanted(parsed, total)]
    results = [_result(*named(index), scores, index) for index in best]
    if parsed.json:
        print_json({"model": info.model, "fingerprint": info.fingerprint, "results": results})
    elif results:
        # The softmax's scale is trained on images against texts. For two of a kind, all but the nearest get 0.
        print_text(_table(results, ["cosine"] if same_kind else ["score", "cosine", "sigmoid"]))
    if not parsed.top and len(results) < total:
        say(f"the best {len(results)} of {total:,}; --top shows more")


def print_json(value: object) -> None:
    print_text(json.dumps(value, indent=2))


def print_text(text: str) -> None:
    print_bytes(f"{text}\n".encode(sys.stdout.encoding, "backslashreplace"))


def _result(name: str, path: str, scores: Scores, index: int) -> dict[str, Any]:
    return {
        "name": name,
        "path": path or None,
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


def print_bytes(data: bytes) -> None:
    try:
        sys.stdout.buffer.write(data)
        sys.stdout.flush()
    except OSError as error:
        # Python would try to flush the rest again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        # A reader such as `head` may stop early.
        if not isinstance(error, BrokenPipeError):
            raise ServiceError(Code.SETUP, f"cannot write the ranking: {error.strerror}") from None


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("must be a whole number, at least 1")
    return int(text)
