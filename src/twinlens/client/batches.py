"""Cuts a stream of items into requests, and reads their replies. Nothing here waits."""

from collections import deque
from concurrent.futures import Future
from typing import NamedTuple

from twinlens.client.channel import Channel
from twinlens.client.items import Item, to_doc
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.messages import ENCODE, RANK, Doc, Request
from twinlens.wire.requests import (
    DROP_IMAGE_CONTENT,
    ITEM_ERRORS,
    add_docs,
    docs_of,
    error_of,
    new_request,
    read_capacity,
    tag_error,
)

# A request closes at this many bytes, so that it stays far below the server's limit.
_BATCH_BYTES = 8 << 20
_LEAST_IN_FLIGHT = 4
# A text costs little to send, and labels in one request share one encoding of their query.
_TEXTS_PER_IMAGE = {ENCODE: 4, RANK: 32}


class Sent(NamedTuple):
    # Each one's id is its item's index. Those that the client itself refused are here too, and were not sent.
    docs: list[Doc]
    reply: Future[Request]
    size: int


class Batches:
    """With a query, the items are its matches on /rank. Without one, they go to /encode."""

    def __init__(self, channel: Channel, batch_size: int, in_flight: int | None, query: Doc | None) -> None:
        self.sent: deque[Sent] = deque()
        self._channel = channel
        self._batch_size = batch_size
        self._in_flight = in_flight
        self._query = query
        self._endpoint = ENCODE if query is None else RANK
        self._count = 0
        self._open: list[Doc] = []
        self._open_bytes, self._open_weight = 0, 0.0

    @property
    def are_enough(self) -> bool:
        """Whether as many requests are in flight as were asked for, or else as keep the server busy."""
        if len(self.sent) < (self._in_flight or _LEAST_IN_FLIGHT):
            return False
        return (
            self._in_flight is not None
            or sum(len(each.docs) for each in self.sent) >= 2 * self._channel.capacity.depth
            or sum(each.size for each in self.sent) >= _LEAST_IN_FLIGHT * _BATCH_BYTES
        )

    def add(self, item: Item) -> None:
        try:
            doc = to_doc(item)
        except ServiceError as error:
            tag_error(doc := Doc(), error)
        doc.id = str(self._count)
        self._count += 1
        size = doc.ByteSize()
        if self._open and self._open_bytes + size > _BATCH_BYTES:
            self._flush()
        self._open.append(doc)
        self._open_bytes += size
        self._open_weight += 1 / _TEXTS_PER_IMAGE[self._endpoint] if doc.HasField("text") else 1
        if self._open_weight >= self._batch_size:
            self._flush()

    def finish(self) -> None:
        """Send what is left. With no items at all one empty request goes, whose reply describes the model."""
        if self._open or not self._count:
            self._flush()

    def cancel(self) -> None:
        while self.sent:
            self.sent.pop().reply.cancel()

    def receive(self) -> tuple[Request | None, list[Doc]]:
        """The oldest request's reply, which must have arrived, and a document for each of its items, in order."""
        docs, answer, _ = self.sent.popleft()
        try:
            reply = answer.result()
        except ServiceError as error:
            if error.code is not Code.TOO_LARGE or not docs:
                raise
            # Halved until it is within this server's limits, or the item that is too large is alone.
            if half := len(docs) // 2:
                self.sent.extendleft([self._send(docs[half:]), self._send(docs[:half])])
                return None, []
            tag_error(docs[0], error)
            return None, docs
        self._channel.capacity = read_capacity(reply)
        answered = docs_of(reply)
        if self._query is not None:
            if error_in_query := error_of(answered[0]):
                raise ServiceError(error_in_query.code, f"the query: {error_in_query}")
            answered = answered[0].matches
        return reply, sorted([*answered, *filter(error_of, docs)], key=lambda doc: int(doc.id))

    def _flush(self) -> None:
        self.sent.append(self._send(self._open))
        self._open, self._open_bytes, self._open_weight = [], 0, 0.0

    def _send(self, docs: list[Doc]) -> Sent:
        request = new_request(self._endpoint, **{ITEM_ERRORS: True, DROP_IMAGE_CONTENT: True})
        good = [doc for doc in docs if not error_of(doc)]
        if self._query is None:
            add_docs(docs_of(request), good)
        else:
            add_docs(docs_of(request), [self._query])
            add_docs(docs_of(request)[0].matches, good)
        has_images = any(doc.HasField("blob") or doc.HasField("tensor") for doc in good)
        data = request.SerializeToString()
        return Sent(docs, self._channel.submit(data, has_images), len(data))
