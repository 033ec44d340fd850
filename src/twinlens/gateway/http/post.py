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
from twinlens.gateway.http.bodies import Body
from twinlens.gateway.http.items import well_formed
from twinlens.gateway.http.replies import Refusal, Shape
from twinlens.gateway.service import Service
from twinlens.inputs.uris import decode_data_uri
from twinlens.wire.arrays import read_array, write_array
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.messages import ENCODE, Doc, Request
from twinlens.wire.requests import docs_of, new_request

_NESTED = ("chunks", "matches")
_ARRAYS = ("tensor", "embedding")
# A document holds one of these. Of several, the first that is not empty wins.
_CONTENT = ("text", "blob", "tensor")


class PostRequest(Shape):
    data: Annotated[list[Any], Field(json_schema_extra={"items": {"type": "object", "title": "Document"}})]
    """docarray 0.21 documents, each with a text, a uri, a blob in base64 or a tensor. /rank reads their matches."""
    exec_endpoint: str | None = Field(None, validation_alias=AliasChoices("execEndpoint", "exec_endpoint"))
    """/encode, which is the default, or /rank."""
    parameters: dict[str, Any] | None = None
    """Such as access_paths, drop_image_content and item_errors."""
    header: dict[str, Any] | None = None
    """Jina's own client sends this. Such a request waits for room where others get 429."""


class PostReply(Shape):
    header: dict[str, Any]
    parameters: dict[str, Any]
    """Those of the request, and the model's name and fingerprint under __results__."""
    routes: list[dict[str, Any]]
    data: list[dict[str, Any]]
    """The documents, with their embeddings or their scored matches."""


async def post(service: Service, body: Body, default_endpoint: str = ENCODE) -> PostReply:
    asked = body.to(PostRequest)
    # Protobuf's JSON mapping is written in Python, and a thread keeps a large request from holding up the rest.
    request = await asyncio.to_thread(_read_request, service, asked, default_endpoint)
    if asked.header:
        reply = await _call_for_jinas_client(service, request, body.size)
    else:
        reply = await service.call(request, body.size)
    return await asyncio.to_thread(_write_reply, reply)


async def _call_for_jinas_client(service: Service, request: Request, size: int) -> Request:
    """It sends 100 requests ahead and never retries, so it is slowed as a stream is."""
    try:
        job = service.check(request, size)
    except ServiceError as error:
        # It shows the message of any error but a 404.
        raise Refusal(400, error.code, error.message) if error.code == Code.NOT_FOUND else error from None
    return await (await service.start_in_turn(job))


def _read_request(service: Service, asked: PostRequest, default_endpoint: str) -> Request:
    request = new_request(well_formed(asked.exec_endpoint or default_endpoint))
    _merge(request, "parameters", asked.parameters, "the request")
    _merge(request.header, "request_id", (asked.header or {}).get("request_id"), "header")
    _Reader(service).read_all(asked.data, docs_of(request), "data", 1)
    # The limits on fields and depth are those of gRPC, which are checked on the bytes.
    return parse_within_limits(request.SerializeToString(), service.settings)


class _Reader:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._count: Iterator[int] = itertools.count(1)
        self._id_suffix = uuid.uuid4().hex[:16]

    def read_all(self, given: Any, docs: Any, place: str, level: int) -> None:
        if not isinstance(given, list):
            raise ServiceError(Code.INVALID, f"{place}: expected a list of documents")
        for index, fields in enumerate(given):
            check_level(level, self._service.settings)
            check_count(next(self._count), self._service.settings)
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
    except (json_format.ParseError, OverflowError, SystemError):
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


def _write_reply(reply: Request) -> PostReply:
    try:
        return PostReply(
            header=json_format.MessageToDict(reply.header),
            parameters=json_format.MessageToDict(reply.parameters),
            routes=[json_format.MessageToDict(route) for route in reply.routes],
            data=[_write(doc) for doc in docs_of(reply)],
        )
    except (ValueError, json_format.Error):
        raise ServiceError(Code.INVALID, "tags and parameters must hold finite numbers") from None


def _write(doc: Doc) -> dict[str, Any]:
    """Empties `doc` of what protobuf's mapping would write slowly, or not in docarray's form."""
    fields: dict[str, Any] = {name: [_write(each) for each in getattr(doc, name)] for name in _NESTED}
    fields |= {name: read_array(getattr(doc, name)).tolist() for name in _ARRAYS if doc.HasField(name)}
    if doc.HasField("blob"):
        fields["blob"] = base64.b64encode(doc.blob).decode()
    # Protobuf leaves out a value of 0, which a softmax can well be.
    fields["scores"] = {
        name: {"value": score.value, **json_format.MessageToDict(score, preserving_proto_field_name=True)}
        for name, score in doc.scores.items()
    }
    for name in fields:
        doc.ClearField(name)
    return json_format.MessageToDict(doc, preserving_proto_field_name=True) | fields
