"""The DocumentArray between split and rank: an envelope, then one flat item for each distinct input.

The envelope's chunks are the request's own documents, and its tensor gives the item for each slot.
An item's `modality` is its tower. Its content becomes a tensor in preprocess and an embedding in encode.
"""

from collections.abc import Iterator

from twinlens.system import metrics
from twinlens.wire.errors import ServiceError
from twinlens.wire.messages import Doc, Request
from twinlens.wire.requests import docs_of, tag_error

ENVELOPE = "request"


def is_pending(item: Doc) -> bool:
    """Neither the envelope, nor failed, nor finished."""
    return item.modality != ENVELOPE and (item.HasField("content") or bool(item.uri))


def pending(request: Request) -> Iterator[Doc]:
    return filter(is_pending, docs_of(request))


def drop_content(item: Doc) -> None:
    item.ClearField("content")
    item.ClearField("uri")


def fail(item: Doc, error: ServiceError) -> None:
    drop_content(item)
    tag_error(item, error)
    metrics.ERRORS.labels(item.modality or "empty", error.code).inc()
