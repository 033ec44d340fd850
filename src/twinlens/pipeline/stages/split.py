"""Turns a request of any shape into a flat list of distinct images and texts."""

from collections.abc import Hashable

import numpy as np

from twinlens.pipeline.access_paths import selected, slots
from twinlens.pipeline.items import ENVELOPE, NO_ITEM, fail, rough_count, tower_of
from twinlens.pipeline.stages.base import Stage
from twinlens.system import metrics
from twinlens.system.long_work import run_aside_if_many
from twinlens.wire.arrays import write_array
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.messages import ENCODE, RANK, Doc, Request
from twinlens.wire.requests import DROP_IMAGE_CONTENT, add_docs, docs_of, parameter
from twinlens.wire.scoring import pair_bias
from twinlens.wire.shared_memory import Span


class Split(Stage):
    def __init__(self, max_text_chars: int) -> None:
        self._max_text_chars = max_text_chars

    async def process(self, request: Request) -> None:
        await run_aside_if_many(rough_count(request), self._split, request)

    def _split(self, request: Request) -> None:
        docs, endpoint = slots(request), request.header.exec_endpoint
        if endpoint == RANK:
            for query in selected(request):
                # Refused here, before any of them is encoded.
                pair_bias("", set(map(tower_of, query.matches)) - {""}, None)
        items: list[Doc] = []
        seen: dict[Hashable, int] = {}
        item_of_slot = np.empty(len(docs), np.int32)
        for slot, doc in enumerate(docs):
            source, content = _content(doc)
            # A user's executor may search by a vector, or delete by an id.
            if source is None and endpoint not in (ENCODE, RANK):
                item_of_slot[slot] = NO_ITEM
                continue
            item_of_slot[slot] = index = seen.setdefault((source, content), len(items))
            if index == len(items):
                items.append(self._item(index, source, doc))

        if parameter(request, DROP_IMAGE_CONTENT):
            for doc in docs:
                doc.ClearField("blob")
                doc.ClearField("tensor")
                if Span.parse(doc.uri):
                    doc.ClearField("uri")
        envelope = Doc(id=ENVELOPE, modality=ENVELOPE)
        add_docs(envelope.chunks, docs_of(request))
        write_array(envelope.tensor, item_of_slot)
        request.data.docs.Clear()
        add_docs(docs_of(request), [envelope, *items])

    def _item(self, index: int, source: str | None, doc: Doc) -> Doc:
        if source is None:
            item = Doc(id=str(index))
            fail(
                item, ServiceError(Code.INVALID, "the document is empty: it has no text, blob, tensor or uri")
            )
            return item
        tower = tower_of(doc)
        item = Doc(id=str(index), modality=tower, **{source: getattr(doc, source)})
        if len(item.text) > (limit := self._max_text_chars):
            fail(
                item, ServiceError(Code.TOO_LARGE, f"the text is over {limit:,} characters (max_text_chars)")
            )
        else:
            metrics.ITEMS.labels(tower).inc()
        return item


def _content(doc: Doc) -> tuple[str | None, Hashable]:
    """The field to encode, and a value that is equal for repeats."""
    source = doc.WhichOneof("content")
    if source == "tensor":
        return source, doc.tensor.SerializeToString()
    content = source and getattr(doc, source)
    if not content and doc.uri:
        return "uri", doc.uri
    # An empty file goes on, for the decoder to say what it is.
    return (source, content) if content or source == "blob" else (None, None)
