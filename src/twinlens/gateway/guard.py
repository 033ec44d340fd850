"""Refuses a request that is past a limit, before any stage works on it."""

from collections.abc import Iterator
from typing import Any

from twinlens.gateway.admission import Load
from twinlens.pipeline.items import tower_of
from twinlens.pipeline.settings import Limits
from twinlens.wire.arrays import read_array
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.messages import Doc, Request
from twinlens.wire.requests import ITEM_ERRORS, docs_of, error_about, parameter, parse_request
from twinlens.wire.shared_memory import Span

# A field takes as little as 2 bytes on the wire and hundreds once parsed, so long messages are counted first.
_ALWAYS_CHEAP_BYTES = 128 * 1024
_FIELDS_PER_ITEM = 24
_FIXED_WIDTHS = {1: 8, 5: 4}
_VARINT, _LENGTH_DELIMITED = 0, 2


def parse_within_limits(data: bytes, limits: Limits) -> Request:
    if len(data) > _ALWAYS_CHEAP_BYTES:
        _refuse_too_many_fields(data, limits)
    return parse_request(data)


def check(request: Request, size: int, limits: Limits) -> Load:
    items = images = 0
    shared = {}
    for doc in _walk(docs_of(request), limits):
        items += 1
        check_count(items, limits)
        if len(doc.matches) > limits.max_matches:
            raise error_about(
                doc, Code.TOO_LARGE, f"it has over {limits.max_matches:,} matches (max_matches)"
            )
        _check_arrays(doc)
        images += tower_of(doc) == "image"
        if span := Span.parse(doc.uri):
            shared[span.path, span.secret], size = span, size + span.length
    check_size(size, limits)
    if not parameter(request, ITEM_ERRORS):
        _refuse_shared_ids(docs_of(request))
    return Load(max(1, items), images, size, (*shared.values(),))


def check_size(size: int, limits: Limits) -> None:
    if size > (limit := limits.max_request_bytes):
        raise ServiceError(Code.TOO_LARGE, f"the request is over {limit:,} bytes (max_request_bytes)")


def check_count(docs: int, limits: Limits) -> None:
    if docs > (limit := limits.max_items):
        raise ServiceError(Code.TOO_LARGE, f"the request has over {limit:,} documents (max_items)")


def check_level(level: int, limits: Limits) -> None:
    if level > (limit := limits.max_nesting):
        raise ServiceError(Code.TOO_LARGE, f"the request is over {limit} levels deep (max_nesting)")


def _walk(docs: Any, limits: Limits, level: int = 1) -> Iterator[Doc]:
    for doc in docs:
        check_level(level, limits)
        yield doc
        for nested in (doc.chunks, doc.matches):
            if nested:
                yield from _walk(nested, limits, level + 1)


def _check_arrays(doc: Doc) -> None:
    """docarray allocates whatever shape an array claims, in the client and in users' own executors."""
    for name in ("tensor", "embedding"):
        if doc.HasField(name):
            try:
                read_array(getattr(doc, name))
            except ServiceError as error:
                raise error_about(doc, error.code, error.message) from None


def _refuse_shared_ids(docs: Any) -> None:
    """clip_client joins replies by id, and would give one document's vector to another."""
    seen = set()
    for doc in docs:
        if doc.id and doc.id in seen:
            raise error_about(doc, Code.INVALID, "another document in the request has the same id")
        seen.add(doc.id)


def _refuse_too_many_fields(data: bytes, limits: Limits) -> None:
    """Walk the wire format without building it. What is malformed is left for the parser to refuse."""
    most_fields = limits.max_items * _FIELDS_PER_ITEM
    fields = docs = 0
    spans = [(Request.DESCRIPTOR, 0, len(data))]
    while spans:
        message, at, end = spans.pop()
        while at < end:
            tag, at = _varint(data, at)
            if tag & 7 == _VARINT:
                _, at = _varint(data, at)
            elif tag & 7 == _LENGTH_DELIMITED:
                length, at = _varint(data, at)
                field = message.fields_by_number.get(tag >> 3)
                if field is not None and field.message_type is not None:
                    spans.append((field.message_type, at, min(at + length, end)))
                    docs += field.message_type is Doc.DESCRIPTOR
                at += length
            else:
                at += _FIXED_WIDTHS.get(tag & 7, 0)
            fields += 1
            check_count(docs, limits)
            if fields > most_fields:
                raise ServiceError(Code.TOO_LARGE, f"the request has over {most_fields:,} fields (max_items)")


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    return value, len(data)
