"""One call's items, cut into requests, and their replies. Nothing here waits."""

import os
import sys
import time
from collections import deque
from collections.abc import Iterable, Sequence, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

from ..wire import requests
from ..wire.errors import Code, ServiceError
from ..wire.items import Modality
from ..wire.messages import ENCODE, RANK, Doc, Request
from ..wire.requests import Capacity, ModelInfo, add_docs, docs_of, error_of, tag_error
from ..wire.scoring import pair_bias
from ..wire.shared_memory import Segment, Segments
from .files import attach
from .items import Item, is_one_item, modality_of, to_doc, to_doc_or_file

# A request closes at this many bytes, so that it stays far below the server's limit.
_BATCH_BYTES = 16 << 20
# For each decoder, a large photo at work and one waiting. The server admits at least as much.
_BYTES_PER_DECODER = 8 << 20
_LEAST_IN_FLIGHT = 4
# A text costs little to send, and labels in one request share one encoding of their query.
_TEXTS_PER_IMAGE = {ENCODE: 4, RANK: 32}
_PROGRESS_SECONDS = 0.25
# Files are read on threads once most have been slow, by their size or their disk. Otherwise threads cost more.
_READERS, _SLOW_READ_SECONDS, _MORE_SLOW_THAN_QUICK = 4, 0.001, 3


class Transport(Protocol):
    """The way to the stages: over gRPC, or in this process."""

    capacity: Capacity
    # Whether the stages may be able to read this process's memory.
    shares_memory: bool

    def submit(self, request: Request, has_images: bool) -> Future[Request]:
        """The reply, which describes its model, or a `ServiceError`. Cancelling the future drops the work."""

    def close(self) -> None: ...


@dataclass(eq=False, repr=False)
class BaseSession:
    """What the calls of one client have in common."""

    transport: Transport
    batch_size: int = 32
    in_flight: int | None = None
    model: str | None = None
    language: str | None = None

    def __post_init__(self) -> None:
        if self.batch_size < 1 or (self.in_flight is not None and self.in_flight < 1):
            raise ValueError("batch_size and in_flight must be at least 1")

    def new_request(self, endpoint: str, parameters: dict[str, Any]) -> Request:
        return requests.new_model_request(endpoint, self.model, self.language, parameters)


class _Entry(NamedTuple):
    # Its id is its item's index. One that the client itself has refused carries its error, and is not sent.
    doc: Doc
    # An image file, which joins its document only in a request.
    file: bytes
    size: int


class _Sent(NamedTuple):
    entries: list[_Entry]
    reply: Future[Request]
    size: int
    segment: Segment | None


class Batches:
    """With a query, the items are its matches on /rank. Without one, they go to /encode."""

    # Set by the first reply.
    info: ModelInfo

    def __init__(self, session: BaseSession, items: Any, show_progress: bool, *query: Item) -> None:
        self.is_one = is_one_item(items)
        self.items = [items] if self.is_one else items
        self._session = session
        self._endpoint = RANK if query else ENCODE
        self._query = to_doc(*query) if query else None
        self._modalities: set[Modality] = set()
        self._sent: deque[_Sent] = deque()
        self._readers: ThreadPoolExecutor | None = None
        self._slow_reads = 0
        self._reading: deque[Future[_Entry]] = deque()
        self._segments = Segments()
        self._open: list[_Entry] = []
        self._open_bytes, self._open_weight = 0, 0.0
        self._added, self._received, self._finished = 0, 0, False
        self._show_progress, self._shown_at = show_progress, 0.0
        if query and isinstance(items, list | tuple):
            # Mixed candidates are refused before any is read or sent.
            self._modalities.update(filter(None, map(modality_of, items)))
            self.bias(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._sent:
            (sent := self._sent.pop()).reply.cancel()
            if sent.segment:
                sent.segment.close()
        self._segments.close()
        if self._readers:
            self._readers.shutdown(wait=False)
        self._print_progress("\n")

    def bias(self, logit_bias: float | None) -> float | None:
        """The bias for this query and its candidates so far. Raises if they mix images and texts."""
        return pair_bias(_modality(self._query), self._modalities, logit_bias)

    def add(self, item: Item) -> None:
        is_file = isinstance(item, os.PathLike)
        if is_file and self._readers:
            self._reading.append(self._readers.submit(self._read_item, item))
            self._take_files(leaving=_READERS)
            return
        self._take_files()
        started = time.perf_counter()
        entry = self._read_item(item)
        is_slow = is_file and time.perf_counter() - started > _SLOW_READ_SECONDS
        self._slow_reads = max(0, self._slow_reads + (1 if is_slow else -is_file))
        if self._slow_reads == _MORE_SLOW_THAN_QUICK and not self._readers:
            self._readers = ThreadPoolExecutor(_READERS, "twinlens-read")
        self._append(entry)

    def _read_item(self, item: Item) -> _Entry:
        try:
            doc, file = self._to_doc(item)
        except ServiceError as error:
            doc, file = Doc(), b""
            tag_error(doc, error)
        return _Entry(doc, file, len(file) + doc.ByteSize())

    def _take_files(self, leaving: int = 0) -> None:
        while len(self._reading) > leaving:
            self._append(self._reading.popleft().result())

    def _append(self, entry: _Entry) -> None:
        doc, file, size = entry
        if self._query is not None and (file or doc.text or doc.uri or doc.HasField("tensor") or doc.blob):
            self._modalities.add(_modality(doc))
            self.bias(None)
        doc.id = str(self._added)
        self._added += 1
        if self._open and self._open_bytes + size > _BATCH_BYTES:
            self._flush()
        self._open.append(entry)
        self._open_bytes += size
        self._open_weight += 1 / _TEXTS_PER_IMAGE[self._endpoint] if doc.HasField("text") else 1
        if self._open_weight >= self._session.batch_size:
            self._flush()

    def finish(self) -> None:
        """Send what is left. With no items at all one empty request goes, whose reply describes the model."""
        self._take_files()
        if self._open or not self._added:
            self._flush()
        self._finished = True

    def due(self) -> Future[Request] | None:
        """The future of the reply that must be received before going on, if one must."""
        if self._sent and (self._finished or self._are_enough() or self._sent[0].reply.done()):
            return self._sent[0].reply
        return None

    def receive(self) -> list[Doc]:
        """A document for each item of the oldest request, in order. Its reply must have arrived."""
        entries, answer, _, segment = self._sent.popleft()
        docs, failure = [entry.doc for entry in entries], answer.exception()
        if segment:
            self._segments.give_back(segment, is_unused=not failure)
        if not isinstance(failure, ServiceError):
            docs = self._read(answer.result(), docs)
        elif failure.code is Code.FORBIDDEN and segment:
            self._session.transport.shares_memory = False
            self._sent.appendleft(self._send(entries))
            return []
        elif failure.code is not Code.TOO_LARGE or not docs:
            raise failure
        elif half := len(docs) // 2:
            # Halved until it is within this server's limits, or the item that is too large is alone.
            self._sent.extendleft(map(self._send, (entries[half:], entries[:half])))
            return []
        else:
            tag_error(docs[0], failure)
        self._received += len(docs)
        if time.monotonic() - self._shown_at > _PROGRESS_SECONDS:
            self._print_progress("")
        return docs

    def _to_doc(self, item: Item) -> tuple[Doc, bytes]:
        content = to_doc_or_file(item)
        return (Doc(blob=b""), content) if isinstance(content, bytes) else (content, b"")

    def _read(self, reply: Request, docs: list[Doc]) -> list[Doc]:
        info = requests.read_model_info(reply)
        if getattr(self, "info", info).fingerprint != info.fingerprint:
            raise ServiceError(Code.UNAVAILABLE, f"the server changed its model to {info.model} in mid-call")
        self.info = info
        answered = docs_of(reply)
        if self._query is not None:
            if error := error_of(answered[0]):
                raise ServiceError(error.code, f"the query: {error}")
            answered = answered[0].matches
        return sorted([*answered, *filter(error_of, docs)], key=lambda doc: int(doc.id))

    def _are_enough(self) -> bool:
        """Whether as many requests are in flight as were asked for, or else as keep the server busy."""
        capacity, count = self._session.transport.capacity, len(self._sent)
        if self._session.in_flight:
            return count >= self._session.in_flight
        if (
            sum(each.size for each in self._sent)
            >= max(_LEAST_IN_FLIGHT, capacity.decoders) * _BYTES_PER_DECODER
        ):
            return count > 1
        return (
            count >= _LEAST_IN_FLIGHT and sum(len(each.entries) for each in self._sent) >= 2 * capacity.depth
        )

    def _flush(self) -> None:
        self._sent.append(self._send(self._open))
        self._open, self._open_bytes, self._open_weight = [], 0, 0.0

    def _send(self, entries: list[_Entry]) -> _Sent:
        transport, good = self._session.transport, [entry for entry in entries if not error_of(entry.doc)]
        request, docs = self._request([entry.doc for entry in good])
        by_reference = transport.shares_memory and transport.capacity.takes_references
        segment = attach(docs, [entry.file for entry in good], self._segments if by_reference else None)
        reply = transport.submit(request, not segment and has_images(docs))
        return _Sent(entries, reply, sum(entry.size for entry in entries), segment)

    def _request(self, docs: list[Doc]) -> tuple[Request, Sequence[Doc]]:
        """The request, and its copies of the documents."""
        request = self._session.new_request(self._endpoint, {requests.DROP_IMAGE_CONTENT: True})
        field = docs_of(request)
        if self._query is not None:
            add_docs(field, [self._query])
            field = field[0].matches
        add_docs(field, docs)
        return request, field

    def _print_progress(self, end: str) -> None:
        if self._show_progress:
            total = f"/{len(self.items):,}" if isinstance(self.items, Sized) else ""
            print(f"\rEncoded {self._received:,}{total}", end=end, file=sys.stderr, flush=True)
            self._shown_at = time.monotonic()


def has_images(docs: Iterable[Doc]) -> bool:
    return any(doc.HasField("blob") or doc.HasField("tensor") for doc in docs)


def _modality(doc: Doc) -> Modality:
    return "text" if doc.HasField("text") else "image"
