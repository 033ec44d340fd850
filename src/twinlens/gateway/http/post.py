"""Jina's JSON form of a request, as clip-as-service's curl recipes and clip_client send it.

It goes straight to the wire form and back. docarray's own reader is slow, and trusts what it reads.
"""

import asyncio
import base64
import itertools
import uuid
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
from google.protobuf import json_format
from numpy.typing import NDArray
from pydantic import AliasChoices, Field

from twinlens.gateway.guard import check_count, check_level, parse_within_limits
from twinlens.gateway.http.replies import Refusal, Shape
from twinlens.gateway.http.routes import Call, example, new_router
from twinlens.pipeline.settings import Limits
from twinlens.wire.arrays import read_array, write_array
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.items import well_formed
from twinlens.wire.messages import ENCODE, Doc, Request
from twinlens.wire.requests import docs_of, new_request
from twinlens.wire.uris import decode_data_uri

_NESTED = ("chunks", "matches")
_ARRAYS = ("tensor", "embedding")
# A document holds one of these. Of several, the first that is not empty wins.
_CONTENT = ("text", "blob", "tensor")

posted = new_router(posted=True)


class PostRequest(Shape):
    data: Annotated[list[Any], Field(json_schema_extra={"items": {"type": "object", "title": "Document"}})]
    """docarray 0.21 documents, each with a text, a uri, a blob in base64 or a tensor. /rank reads their matches."""
    exec_endpoint: str | None = Field(None, validation_alias=AliasChoices("execEndpoint", "exec_endpoint"))
    """/encode, which is the default, or /rank."""
    parameters: dict[str, Any] | None = None
    """Such as model, access_paths, drop_image_content and item_errors."""
    header: dict[str, Any] | None = None
    """Jina's own client sends this. Such a request waits for room where others get 429."""


class PostReply(Shape):
    header: dict[str, Any]
    parameters: dict[str, Any]
    """Those of the request, and the model's name and fingerprint under __results__."""
    routes: list[dict[str, Any]]
    data: list[dict[str, Any]]
    """The documents, with their embeddings or their scored matches."""


@posted.post(
    "/post",
    summary="Encode or rank, in clip-as-service's format",
    openapi_extra=example({"data": [{"text": "a cat"}], "execEndpoint": "/encode"}),
)
async def post(asked: PostRequest, call: Call) -> PostReply:
    # Protobuf's JSON mapping is written in Python, and a thread keeps a large request from holding up the rest.
    request = await asyncio.to_thread(_read_request, asked, call.service.limits)
    try:
        job = await call.check(request)
    except ServiceError as error:
        # Jina's client shows the message of any error but a 404.
        raise (
            Refusal(400, error.code, error.message)
            if asked.header and error.code == Code.NOT_FOUND
            else error
        ) from None
    # It also sends 100 requests ahead and never retries, so it is slowed as a stream is.
    reply = await call.answer(job, waits=bool(asked.header))
    data: Any = map(_write, docs_of(reply))
    routes = [_to_dict(route) for route in reply.routes]
    return PostReply.model_construct(
        header=_to_dict(reply.header), parameters=_to_dict(reply.parameters), routes=routes, data=data
    )


async def post_to(asked: PostRequest, call: Call, endpoint: str) -> PostReply:
    """For Jina's form sent to an endpoint's own path."""
    return await post(asked.model_copy(update={"exec_endpoint": asked.exec_endpoint or endpoint}), call)


def _read_request(asked: PostRequest, limits: Limits) -> Request:
    request = new_request(well_formed(asked.exec_endpoint or ENCODE))
    _merge(request, "parameters", asked.parameters, "the request")
    _merge(request.header, "request_id", (asked.header or {}).get("request_id"), "header")
    _Reader(limits).read_all(asked.data, docs_of(request), "data", 1)
    # The limits on fields and depth are those of gRPC, which are checked on the bytes.
    return parse_within_limits(request.SerializeToString(), limits)


class _Reader:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._count: Iterator[int] = itertools.count(1)
        self._id_suffix = uuid.uuid4().hex[:16]

    def read_all(self, given: Any, docs: Any, place: str, level: int) -> None:
        if not isinstance(given, list):
            raise ServiceError(Code.INVALID, f"{place}: expected a list of documents")
        for index, fields in enumerate(given):
            check_level(level, self._limits)
            check_count(next(self._count), self._limits)
            self._read(fields, docs.add(), f"{place}[{index}]", level)

    def _read(self, fields: Any, doc: Doc, place: str, level: int) -> None:
        if not isinstance(fields, dict):
            raise ServiceError(Code.INVALID, f"{place}: a document is a JSON object")
        content = next((name for name in _CONTENT if fields.get(name)), "text")
        for name in Doc.DESCRIPTOR.fields_by_name:
            if (value := fields.get(name)) is None or (name in _CONTENT and name != content):
                continue
            if name in _NESTED:
                self.read_all(value, getattr(doc, name), f"{place}.{name}", level + 1)
            elif name in _ARRAYS:
                write_array(getattr(doc, name), _to_array(value, f"{place}.{name}"))
            elif name == "blob":
                doc.blob = _to_bytes(value, place)
            elif name in ("text", "uri") and isinstance(value, str):
                setattr(doc, name, well_formed(value))
            else:
                _merge(doc, name, value, place)
        # Errors name a document by its id, and a stage that stores documents needs ids that never repeat.
        doc.id = doc.id or f"{place}@{self._id_suffix}"


def _merge(message: Any, name: str, value: Any, place: str) -> None:
    try:
        json_format.ParseDict({name: value}, message, ignore_unknown_fields=True)
    except (json_format.ParseError, OverflowError, RecursionError, SystemError):
        raise ServiceError(Code.INVALID, f"{place}: {name} has a value that it cannot hold") from None


def _to_bytes(value: Any, place: str) -> bytes:
    try:
        return decode_data_uri("data:;base64," + value)
    except (ServiceError, TypeError):
        raise ServiceError(Code.INVALID, f"{place}: blob must be base64") from None


def _to_array(value: Any, place: str) -> NDArray[Any]:
    """JSON has no dtype: whole numbers from 0 to 255 are uint8, and all others float32."""
    try:
        # Left to choose, NumPy would make every cell as wide as the longest string among them.
        cells = np.array(value, dtype=object)
        kinds = set(map(type, cells.ravel()))
        if kinds <= {int, float}:
            with np.errstate(over="ignore"):
                numbers = cells.astype(np.float32)
            fits = kinds == {int} and numbers.min() >= 0 and numbers.max() <= 255
            return numbers.astype(np.uint8) if fits else numbers
    except (ValueError, OverflowError):
        pass
    raise ServiceError(Code.INVALID, f"{place}: expected numbers in nested lists of equal lengths")


def _to_dict(message: Any, **options: Any) -> dict[str, Any]:
    try:
        return json_format.MessageToDict(message, **options)
    except (ValueError, json_format.Error):
        raise ServiceError(Code.INVALID, "tags and parameters must hold finite numbers") from None


def _write(doc: Doc) -> dict[str, Any]:
    """Protobuf's own mapping would write the lists and arrays slowly, and not in docarray's form."""
    fields: dict[str, Any] = {name: map(_write, getattr(doc, name)) for name in _NESTED}
    fields |= {name: read_array(getattr(doc, name)).tolist() for name in _ARRAYS if doc.HasField(name)}
    if doc.HasField("blob"):
        fields["blob"] = base64.b64encode(doc.blob).decode()
    # Protobuf leaves out a value of 0, which a softmax can well be.
    fields["scores"] = {
        name: {"value": score.value, **_to_dict(score, preserving_proto_field_name=True)}
        for name, score in doc.scores.items()
    }
    rest = Doc(**{field.name: value for field, value in doc.ListFields() if field.name not in fields})
    return _to_dict(rest, preserving_proto_field_name=True) | fields
