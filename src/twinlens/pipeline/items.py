"""The DocumentArray between split and rank: an envelope, then one flat item for each distinct input.

The envelope's chunks are the request's own documents, and its tensor gives the item for each slot.
An item's `modality` is its tower. Its content becomes a tensor in preprocess and an embedding in encode.
On one machine an image's file and pixels lie in shared memory instead, and its `parent_id` says where.
"""

from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from twinlens.inputs.spec import SharedImage
from twinlens.model.spec import ModelSpec
from twinlens.system import metrics
from twinlens.system.fair_queue import Caller
from twinlens.system.long_work import MANY_ITEMS
from twinlens.wire.arrays import write_array
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.messages import Doc, Request
from twinlens.wire.requests import LANGUAGE, docs_of, parameter, set_tags, tag_error, tags_of
from twinlens.wire.shared_memory import Span

ENVELOPE = "request"
# In the envelope's tensor, for a document that has nothing to encode and is left as it is.
NO_ITEM = -1


def is_pending(item: Doc) -> bool:
    """Neither the envelope, nor failed, nor finished."""
    return item.modality != ENVELOPE and (item.HasField("content") or bool(item.uri))


def pending(request: Request) -> Iterator[Doc]:
    return filter(is_pending, docs_of(request))


def shared_image(item: Doc) -> SharedImage | None:
    spans: Any = map(Span.parse, item.parent_id.split())
    return SharedImage(*spans) if item.parent_id else None


def drop_content(item: Doc) -> None:
    item.ClearField("content")
    item.ClearField("uri")


def replace_content(item: Doc, field: str, array: NDArray[Any]) -> None:
    """Record a stage's result for the item, in its `tensor` or its `embedding`."""
    drop_content(item)
    write_array(getattr(item, field), array)
    metrics.ITEMS.labels(item.modality).inc()


def fail(item: Doc, error: ServiceError) -> None:
    drop_content(item)
    tag_error(item, error)
    metrics.ERRORS.labels(item.modality or "empty", error.code).inc()


def name_model(envelope: Doc, spec: ModelSpec) -> None:
    """Rank serves every model, and learns from the envelope how this one scores."""
    if tags_of(envelope).get("fingerprint", spec.fingerprint) != spec.fingerprint:
        raise ServiceError(Code.SETUP, "preprocess and encode have different models: give both the same one")
    set_tags(envelope, fingerprint=spec.fingerprint, logit_scale=spec.logit_scale, logit_bias=spec.logit_bias)


def name_caller(piece: Request, caller: Caller) -> None:
    """The stages let callers take turns."""
    piece.header.request_id = " ".join(map(str, caller))


def caller_of(piece: Request) -> Caller:
    return tuple(piece.header.request_id.split())


def language_of(request: Request, default: str | None = None) -> str | None:
    language = parameter(request, LANGUAGE)
    # Cut, since it is kept in the text cache.
    return default if language is None else str(language)[:40]


def tower_of(doc: Doc) -> str:
    """The tower for a client's document, or "" if it has nothing to encode."""
    if doc.text:
        return "text"
    return "image" if doc.uri or doc.WhichOneof("content") in ("blob", "tensor") else ""


def rough_count(request: Request) -> int:
    """Of its documents, quickly, and far enough to tell whether they are many."""
    return sum(1 + len(doc.chunks) + len(doc.matches) for doc in docs_of(request)[:MANY_ITEMS])
