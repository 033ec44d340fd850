"""JSON replies, and the one shape that every error takes."""

import asyncio
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict
from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Send

from twinlens.gateway.admission import Transfer
from twinlens.wire.errors import Code, ServiceError, Status

RETRY_SOON = {"Retry-After": "1"}
_CHUNK_BYTES = 256 * 1024
# A reply's length is not known until its end, so it counts as done when it has sent this much.
_LONG_REPLY_BYTES = 64 << 20


class Shape(BaseModel):
    """A JSON object. Its fields' docstrings go into the OpenAPI description."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    @classmethod
    def for_fields(cls, fields: dict[str, Any]) -> type["Shape"]:
        """The shape to read a body as, for a route that takes more than one."""
        return cls


class Refusal(ServiceError):
    """An error for which HTTP has a more exact status than its code's own."""

    def __init__(self, http: int, code: Code, message: str, headers: Mapping[str, str] = {}) -> None:
        super().__init__(code, message)
        self._http, self.headers = http, headers

    @property
    def status(self) -> Status:
        return super().status._replace(http=self._http)


class Error(Shape):
    message: str
    """One line that names the cause."""
    type: Literal["invalid_request_error", "server_error"]
    param: None = None
    code: Code


class ErrorReply(Shape):
    error: Error
    message: str
    """The same message, where Cohere's clients look for it."""


async def send_json(content: Any, send: Send, transfer: Transfer) -> None:
    """A list may be an iterator, which is written only as fast as the caller reads. Floats in JSON are large."""
    headers = [(b"content-type", b"application/json")]
    unsent, chunk = [{"type": "http.response.start", "status": 200, "headers": headers}], bytearray()

    async def flush(more: bool) -> None:
        unsent.append({"type": "http.response.body", "body": bytes(chunk), "more_body": more})
        while unsent:
            await send(unsent.pop(0))

    for part in _json_parts(content):
        if len(chunk) > _CHUNK_BYTES:
            await flush(more=True)
            transfer.done = min(1, transfer.done + len(chunk) / _LONG_REPLY_BYTES)
            chunk.clear()
            await asyncio.sleep(0)
        chunk += part
    if unsent:
        headers.append((b"content-length", b"%d" % len(chunk)))
    await flush(more=False)


def _json_parts(value: Any) -> Iterator[bytes]:
    fields = vars(value) if isinstance(value, Shape) else value
    if isinstance(value, Iterator):
        yield b"["
        for index, each in enumerate(value):
            yield b"," * bool(index)
            yield from _json_parts(each)
        yield b"]"
    elif isinstance(fields, dict) and any(isinstance(each, Iterator) for each in fields.values()):
        for index, (name, each) in enumerate(fields.items()):
            yield b'%c"%b":' % (b"{,"[bool(index)], name.encode())
            yield from _json_parts(each)
        yield b"}"
    else:
        yield to_json(value, inf_nan_mode="null")


def error_reply(error: ServiceError) -> Response:
    status = error.status.http
    headers = dict(error.headers) if isinstance(error, Refusal) else {}
    if error.retryable:
        headers |= RETRY_SOON
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    detail = Error(
        message=error.message,
        type="invalid_request_error" if status < 500 else "server_error",
        code=error.code,
    )
    return Response(
        to_json(ErrorReply(error=detail, message=error.message)), status, headers, "application/json"
    )
