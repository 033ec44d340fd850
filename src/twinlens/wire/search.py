"""The index's endpoints, and what their requests and replies hold."""

from typing import Any, NamedTuple

from .errors import Code, ServiceError
from .messages import Doc, Request
from .requests import parameter, plain

INDEX, SEARCH, DELETE = "/index", "/search", "/delete"
# A match's score: 1 less the cosine, as AnnLite gives it.
DISTANCE = "cosine"
DEFAULT_LIMIT, MOST_MATCHES = 10, 1000
_MOST_CONDITIONS = 32


class Hit(NamedTuple):
    """An indexed document that a search has found."""

    id: str
    cosine: float
    tags: dict[str, Any]
    text: str | None
    uri: str | None


def hits_of(query: Doc) -> list[Hit]:
    return [
        Hit(each.id, 1 - each.scores[DISTANCE].value, plain(each.tags), each.text or None, each.uri or None)
        for each in query.matches
    ]


def read_search(request: Request, queries: int, most: int) -> tuple[int, dict[str, Any]]:
    """Its limit, and the tags that a match must have. `most` is for the matches of all its queries."""
    limit, where = (plain(parameter(request, name)) for name in ("limit", "filter"))
    limit, where = DEFAULT_LIMIT if limit is None else limit, {} if where is None else where
    if type(limit) is not int or not 0 < limit <= MOST_MATCHES:
        raise ServiceError(Code.INVALID, f"limit must be a whole number from 1 to {MOST_MATCHES:,}")
    if queries * limit > most:
        raise ServiceError(Code.TOO_LARGE, f"the queries times the limit are over {most:,} (max_items)")
    if not isinstance(where, dict) or len(where) > _MOST_CONDITIONS:
        raise ServiceError(Code.INVALID, f'a filter gives up to {_MOST_CONDITIONS} tags, as {{"year": 2024}}')
    for name, value in where.items():
        keys = [*value] if isinstance(value, dict) else []
        # How AnnLite's users write equality.
        if keys == ["$eq"]:
            where[name] = value["$eq"]
        elif operators := [key for key in (name, *keys) if key.startswith("$")]:
            raise ServiceError(
                Code.INVALID, f"a filter tests only equality, so it takes no {operators[0]:.40}"
            )
    return limit, where
