"""`index`, `search` and `delete`, for a server that has an index."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from ..wire.messages import Doc, Request
from ..wire.requests import DROP_IMAGE_CONTENT, docs_of, error_of, plain, tags_of, was_cut
from ..wire.search import DEFAULT_LIMIT, DELETE, INDEX, SEARCH, hits_of
from .batches import BaseSession, Batches
from .calls import as_json, write_document
from .items import Item, Items, is_instance
from .results import ItemErrors, warn_of_cuts
from .session import AsyncSession, Session, _run, _run_async


def _to_index(document: Item) -> Doc:
    doc = _to_query(document)
    if not (
        is_instance(document, "docarray", "Document") or (isinstance(document, Mapping) and "id" in document)
    ):
        # The same each time, so that indexing it again adds no copy.
        words = json.dumps([doc.text, doc.uri, plain(doc.tags)]).encode()
        digest = hashlib.sha256(words + doc.blob + doc.tensor.dense.buffer + doc.embedding.dense.buffer)
        doc.id = (
            as_json(document, "the path") if isinstance(document, os.PathLike) else digest.hexdigest()[:32]
        )
    return doc


def _to_query(query: Item) -> Doc:
    return write_document({"vector": query} if _is_vector(query) else query)


def _to_delete(id: Any) -> Doc:
    return write_document({"id": id})


def _is_vector(query: Item) -> bool:
    return isinstance(query, np.ndarray | list | tuple) and len(query) > 0 and isinstance(query[0], Real)


# How an item is written, and how its answer is read.
_FORMS: dict[str, tuple[Callable[[Item], Doc], Callable[[Doc], Any]]] = {
    INDEX: (_to_index, lambda doc: doc.parent_id),
    SEARCH: (_to_query, hits_of),
    DELETE: (_to_delete, lambda doc: tags_of(doc).get("deleted")),
}


class _Documents(Batches):
    """`Batches` needs `id` for an item's index. So its own id waits in `parent_id`, and they swap on the wire."""

    def __init__(
        self,
        session: BaseSession,
        endpoint: str,
        items: Items,
        show_progress: bool = False,
        **parameters: Any,
    ) -> None:
        if endpoint != DELETE and _is_vector(items):
            items = {"vector": items}
        elif isinstance(items, np.ndarray) and (items.ndim, items.dtype.kind) in (
            (2, "f"),
            (1, "i"),
            (1, "u"),
        ):
            # Vectors or ids, which `encode` would take for one picture.
            items = list(items)
        super().__init__(session, items, show_progress)
        self._target, self._parameters = endpoint, as_json(parameters, "the limit and filter")
        self._results: dict[int, Any] = {}
        self._errors: dict[int, Any] = {}
        self._cut: list[int] = []

    def _to_doc(self, item: Item) -> tuple[Doc, bytes]:
        doc = _swapped(_FORMS[self._target][0](item))
        if not (file := doc.blob):
            return doc, b""
        # A copy, since a document keeps the memory of what it once held.
        doc.blob = b""
        return Doc.FromString(doc.SerializeToString()), file

    def _request(self, docs: list[Doc]) -> tuple[Request, Sequence[Doc]]:
        request = self._session.new_request(self._target, {DROP_IMAGE_CONTENT: True, **self._parameters})
        for doc in docs:
            (sent := docs_of(request).add()).CopyFrom(doc)
            _swapped(sent)
        return request, docs_of(request)

    def _read(self, reply: Request, docs: list[Doc]) -> list[Doc]:
        for doc in docs_of(reply):
            _swapped(doc)
        return super()._read(reply, docs)

    def keep(self, doc: Doc) -> None:
        if error := error_of(doc):
            self._errors[int(doc.id)] = error
        else:
            self._results[int(doc.id)] = _FORMS[self._target][1](doc)
            self._cut += [int(doc.id)] * was_cut(doc)

    def outcome(self) -> Any:
        if self._errors:
            raise ItemErrors(self._errors, results=self._results)
        return self._results[0] if self.is_one else list(self._results.values())

    def run(self) -> Any:
        for doc in _run(self):
            self.keep(doc)
        warn_of_cuts(self._cut)
        return self.outcome()

    async def run_async(self) -> Any:
        async for doc in _run_async(self):
            self.keep(doc)
        warn_of_cuts(self._cut)
        return self.outcome()


def _swapped(doc: Doc) -> Doc:
    doc.id, doc.parent_id = doc.parent_id, doc.id
    return doc


class SearchSession(Session):
    """One item gives one result, and several a list. Bad ones raise `ItemErrors`, which has the others' results."""

    def index(self, documents: Items, *, show_progress: bool = False) -> Any:
        """Adds or replaces documents, as `call` takes them, and gives their ids."""
        return _Documents(self, INDEX, documents, show_progress).run()

    def search(
        self, queries: Items, *, limit: int = DEFAULT_LIMIT, filter: Mapping[str, Any] | None = None
    ) -> Any:
        """The best `Hit`s with the tags in `filter`, for a text, an image, a vector or {"id": ...}."""
        return _Documents(self, SEARCH, queries, limit=limit, filter=filter).run()

    def delete(self, ids: Items) -> Any:
        """Whether each was in the index."""
        return _Documents(self, DELETE, ids).run()


class AsyncSearchSession(AsyncSession):
    async def index(self, documents: Items, *, show_progress: bool = False) -> Any:
        return await _Documents(self, INDEX, documents, show_progress).run_async()

    async def search(
        self, queries: Items, *, limit: int = DEFAULT_LIMIT, filter: Mapping[str, Any] | None = None
    ) -> Any:
        return await _Documents(self, SEARCH, queries, limit=limit, filter=filter).run_async()

    async def delete(self, ids: Items) -> Any:
        return await _Documents(self, DELETE, ids).run_async()
