"""Keeps the documents' vectors and tags in a store, searches them, and deletes them."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from twinlens.index import Match, Owner, Record, SqliteStore, Store
from twinlens.index.store import WAIT_SECONDS, Floats, unit
from twinlens.model.spec import ModelSpec
from twinlens.pipeline.access_paths import selected
from twinlens.pipeline.settings import Limits
from twinlens.pipeline.stages.base import Stage
from twinlens.wire.arrays import read_array
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.items import well_formed
from twinlens.wire.messages import Doc, Request
from twinlens.wire.requests import (
    ITEM_ERRORS,
    OURS,
    check_tags,
    error_about,
    error_of,
    parameter,
    plain,
    set_tags,
    tag_error,
)
from twinlens.wire.search import DELETE, DISTANCE, INDEX, SEARCH, read_search
from twinlens.wire.uris import is_data_uri

# PostgreSQL's B-tree takes keys of up to 2,704 bytes.
_MOST_ID_BYTES = 2048
_MOST_TAG_BYTES = 32 * 1024
_KEPT_CHARS = 4096

_Result = TypeVar("_Result")


def _open(place: str, owner: Owner) -> Store:
    if place.startswith(("postgresql://", "postgres://")):
        from twinlens.index.postgres import PostgresStore

        return PostgresStore(place, owner)
    # Another kind of address must not become a file's name, password and all.
    if not place or "://" in place or "password=" in place:
        raise ServiceError(Code.SETUP, "give --index or TWINLENS_INDEX a file's path, or postgresql://...")
    return SqliteStore(Path(place).expanduser(), owner)


class Index(Stage):
    def __init__(self, spec: ModelSpec, place: str, limits: Limits) -> None:
        self.spec, self._limits, self._dimensions = spec, limits, spec.dimensions
        self._store = _open(place, Owner(spec.name, spec.fingerprint, spec.dimensions))
        self._last_call = 0.0

    @property
    def is_working(self) -> bool:
        """Each call of the store has a deadline of its own."""
        return time.monotonic() - self._last_call < WAIT_SECONDS

    def status(self) -> dict[str, Any]:
        return {"endpoints": [INDEX, SEARCH, DELETE], "serves_all": False}

    async def process(self, request: Request) -> None:
        endpoint, docs = request.header.exec_endpoint, [doc for doc in selected(request) if not error_of(doc)]
        if endpoint == INDEX:
            await self._call(
                lambda: self._store.put([record for _, record in _good(request, docs, self._record)])
            )
        elif endpoint == SEARCH:
            await self._search(request, docs)
        elif endpoint == DELETE:
            if parameter(request, "ids") is not None:
                raise ServiceError(Code.INVALID, "send a document for each id, in place of the parameter ids")
            for doc, found in zip(
                docs, await self._call(self._store.delete, [doc.id for doc in docs]), strict=True
            ):
                set_tags(doc, deleted=found)

    async def close(self) -> None:
        self._store.close()

    async def _call(self, job: Callable[..., _Result], *arguments: Any) -> _Result:
        def timed() -> _Result:
            self._last_call = time.monotonic()
            return job(*arguments)

        return await asyncio.to_thread(timed)

    def _record(self, doc: Doc) -> Record:
        if not doc.id or len(doc.id.encode()) > _MOST_ID_BYTES:
            raise ServiceError(Code.INVALID, f"it needs an id, of up to {_MOST_ID_BYTES:,} bytes")
        if not doc.HasField("embedding"):
            raise ServiceError(Code.INVALID, "it has no text, image or vector to index")
        if doc.tags.ByteSize() > _MOST_TAG_BYTES:
            raise ServiceError(Code.TOO_LARGE, f"its tags are over {_MOST_TAG_BYTES:,} bytes")
        check_tags(tags := plain(doc.tags))
        # Kept for its matches to show. This key is never a user's own.
        shown = {"text": doc.text[:_KEPT_CHARS], "uri": "" if is_data_uri(doc.uri) else doc.uri[:_KEPT_CHARS]}
        return Record(doc.id, unit(read_array(doc.embedding), self._dimensions), tags | {OURS: shown})

    def _query(self, doc: Doc) -> Floats:
        if doc.HasField("embedding"):
            return unit(read_array(doc.embedding), self._dimensions)
        if doc.HasField("text"):
            raise ServiceError(Code.INVALID, "the text is empty")
        if record := self._store.get(doc.id):
            return record.vector
        raise ServiceError(Code.NOT_FOUND, "it has no text, image or vector, and its id is not in the index")

    async def _search(self, request: Request, docs: list[Doc]) -> None:
        limit, where = read_search(request, len(docs), self._limits.max_items)
        room = int(self._limits.max_request_bytes)
        # One call for each, so that others get their turn and a caller who leaves costs no more.
        for each in docs:
            for doc, vector in await self._call(_good, request, [each], self._query):
                doc.ClearField("matches")
                for match in await self._call(self._store.search, vector, limit, where):
                    room -= _write(match, doc.matches.add()).ByteSize()
                    if room < 0:
                        raise ServiceError(
                            Code.TOO_LARGE, "the matches are over max_request_bytes: lower the limit"
                        )


def _good(request: Request, docs: list[Doc], read: Callable[[Doc], _Result]) -> list[tuple[Doc, _Result]]:
    """Those that `read` takes. Any other carries its error, or fails a request that does not ask for that."""
    good = []
    for doc in docs:
        try:
            good.append((doc, read(doc)))
        except ServiceError as error:
            # The store's own trouble is no fault of the document.
            if error.code in (Code.SETUP, Code.OVERLOADED):
                raise
            if not parameter(request, ITEM_ERRORS):
                raise error_about(doc, error.code, error.message) from None
            tag_error(doc, error)
    return good


def _write(match: Match, doc: Doc) -> Doc:
    shown = {name: value for name, value in match.tags.pop(OURS, {}).items() if value}
    doc.MergeFrom(Doc(id=well_formed(match.id), **shown))
    doc.tags.update(match.tags)
    doc.scores[DISTANCE].value, doc.scores[DISTANCE].op_name = max(0, 1 - match.cosine), DISTANCE
    return doc
