"""Keeps the documents that could not be encoded away from users' executors."""

from collections.abc import Iterator
from typing import Any

from twinlens.wire.messages import Doc
from twinlens.wire.requests import add_docs, error_of

# The id of the document that holds a list, or None at the top, and which of its lists it is.
_Place = tuple[str | None, str]


class FailedDocuments:
    def __init__(self, docs: Any) -> None:
        """Takes them out of `docs`, at any depth."""
        self._taken: dict[_Place, list[tuple[int, Doc]]] = {}
        for place, field in _lists(docs):
            for index in reversed([index for index, doc in enumerate(field) if error_of(doc)]):
                self._taken.setdefault(place, []).insert(0, (index, field.pop(index)))

    def __bool__(self) -> bool:
        return bool(self._taken)

    def put_back(self, docs: Any) -> None:
        """Each where it was, unless the executor has dropped the document that held it."""
        for place, field in _lists(docs):
            if taken := self._taken.pop(place, None):
                merged = list(field)
                for index, doc in taken:
                    merged.insert(index, doc)
                del field[:]
                add_docs(field, merged)


def _lists(docs: Any, place: _Place = (None, "")) -> Iterator[tuple[_Place, Any]]:
    yield place, docs
    for doc in docs:
        yield from _lists(doc.chunks, (doc.id, "chunks"))
        yield from _lists(doc.matches, (doc.id, "matches"))
