"""Cuts a stream of items into requests, and reads their replies. Nothing here waits."""

from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field

from twinlens.client.channel import Channel
from twinlens.client.items import Item, to_doc
from twinlens.errors import Code, ServiceError
from twinlens.wire import ENCODE, RANK, Doc, Request
from twinlens.wire.requests import DROP_IMAGE_CONTENT, ITEM_ERRORS, docs_of, error_of, new_request, note_error

# A request closes at this many bytes, so that it stays far below the server's limit.
_BATCH_BYTES = 8 << 20
# A text costs little to send, and labels in one request share one encoding of their query.
_TEXTS_PER_IMAGE = {ENCODE: 4, RANK: 32}


@dataclass
class Batch:
    """Items that share a request. Each document's id is its item's index."""

    docs: list[Doc] = field(default_factory=list)
    refused: list[Doc] = field(default_factory=list)
    weight: float = 0.0
    size: int = 0


@dataclass(frozen=True)
class Sent:
    batch: Batch
    reply: Future[Request]


class Batches:
    """With a query, the items are its matches on /rank. Without one, they go to /encode."""

    def __init__(self, channel: Channel, batch_size: int, query: Doc | None) -> None:
        self.sent: deque[Sent] = deque()
        self._channel = channel
        self._batch_size = batch_size
        self._query = query
        self._endpoint = ENCODE if query is None else RANK
        self._open = Batch()
        self._count = 0

    def add(self, item: Item) -> None:
        try:
            doc = to_doc(item)
        except ServiceError as error:
            note_error(doc := Doc(), error)
        doc.id = str(self._count)
        self._count += 1
        size = doc.ByteSize()
        if self._open.size + size > _BATCH_BYTES:
            self.flush()
        batch = self._open
        (batch.refused if doc.HasField("tags") else batch.docs).append(doc)
        batch.size += size
        batch.weight += 1 / _TEXTS_PER_IMAGE[self._endpoint] if doc.HasField("text") else 1
        if batch.weight >= self._batch_size:
            self.flush()

    def finish(self) -> None:
        """Send what is left. With no items at all one empty request goes, whose reply describes the model."""
        if self._count:
            self.flush()
        else:
            self._send(self._open)

    def flush(self) -> None:
        if self._open.weight:
            self._send(self._open)
            self._open = Batch()

    def cancel(self) -> None:
        while self.sent:
            self.sent.pop().reply.cancel()

    def receive(self) -> tuple[Request | None, list[Doc]]:
        """The oldest request's reply, which must have arrived, and a document for each of its items, in order."""
        sent = self.sent.popleft()
        docs = sent.batch.docs
        try:
            reply = sent.reply.result()
        except ServiceError as error:
            # An item over the batch size travels alone, so one that is over the server's limit fails alone.
            if error.code is not Code.TOO_LARGE or len(docs) != 1:
                raise
            reply = None
            note_error(docs[0], error)
        else:
            docs = docs_of(reply)
            if self._query is not None:
                if error_in_query := error_of(docs[0]):
                    raise ServiceError(error_in_query.code, f"the query: {error_in_query}")
                docs = docs[0].matches
        return reply, sorted([*docs, *sent.batch.refused], key=lambda doc: int(doc.id))

    def _send(self, batch: Batch) -> None:
        request = new_request(self._endpoint, **{ITEM_ERRORS: True, DROP_IMAGE_CONTENT: True})
        if self._query is None:
            docs_of(request).extend(batch.docs)
        else:
            docs_of(request).append(self._query)
            docs_of(request)[0].matches.extend(batch.docs)
        has_images = any(doc.HasField("blob") or doc.HasField("tensor") for doc in batch.docs)
        batch.docs = [Doc(id=doc.id) for doc in batch.docs]
        self.sent.append(Sent(batch, self._channel.submit(request, has_images)))
