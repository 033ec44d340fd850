"""Which documents of a request are to be encoded: docarray's access paths, such as "@r,c" or "@cm[:3]"."""

import re
from collections.abc import Iterator, Sequence

from google.protobuf.struct_pb2 import ListValue

from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.messages import RANK, Doc, Request
from twinlens.wire.requests import docs_of, parameter

_SLICE = r"(?:-?\d+)?(?::(?:-?\d+)?)?(?::(?:-?[1-9]\d*)?)?"
_STEP = re.compile(rf"([rcm])(?:\[({_SLICE})\]|({_SLICE}))")
_MOST_PATHS = 16
_LONGEST_PATH = 64


def selected(request: Request) -> list[Doc]:
    """The documents that the request's access paths name. On /rank these are the queries."""
    paths = parameter(request, "access_paths") or parameter(request, "traversal_paths") or "@r"
    if isinstance(paths, ListValue):
        paths = ",".join(map(str, paths.items()))
    each = dict.fromkeys(part.strip().removeprefix("@") for part in str(paths).split(",", _MOST_PATHS))
    return [doc for path in each for doc in _follow(docs_of(request), _steps(path))]


def slots(request: Request) -> list[Doc]:
    """Every document that needs a vector, in an order that split and rank both arrive at."""
    docs = selected(request)
    if request.header.exec_endpoint == RANK:
        return [doc for query in docs for doc in (query, *query.matches)]
    return docs


def _steps(path: str) -> list[tuple[str, slice]]:
    if not 0 < len(path) <= _LONGEST_PATH or _STEP.sub("", path):
        raise ServiceError(
            Code.INVALID, f"access path {path[:_LONGEST_PATH]!r} is not like @r, @c or @cm[:3]"
        )
    return [
        (level, slice(*(int(bound) if bound else None for bound in (bracketed or bare).split(":"))))
        for level, bracketed, bare in _STEP.findall(path)
    ]


def _follow(docs: Sequence[Doc], steps: list[tuple[str, slice]]) -> Iterator[Doc]:
    if not steps:
        yield from docs
        return
    (level, part), *rest = steps
    groups = [docs] if level == "r" else [doc.chunks if level == "c" else doc.matches for doc in docs]
    for group in groups:
        yield from _follow(list(group)[part], rest)
