"""Reads a request's body, as JSON or as a form, in bounded memory and time."""

import asyncio
import io
import json
import logging
from collections.abc import AsyncGenerator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.datastructures import Headers
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from twinlens.gateway.admission import Admission, Transfer
from twinlens.gateway.connections import Peer
from twinlens.gateway.guard import check_size
from twinlens.gateway.http.replies import Refusal
from twinlens.pipeline.settings import Limits
from twinlens.wire.errors import Code, ServiceError

# The HTTP server buffers this much for each connection anyway, so a search phrase never waits for room.
_SMALL_BYTES = 64 * 1024
_PHOTO_BYTES = 8 << 20
# A body holds its room while it arrives, so it may not stall or trickle.
_PATIENCE_SECONDS = 30.0
_SLOWEST_BYTES_PER_SECOND = 8 * 1024
# A value takes as little as 2 bytes in JSON and 80 once parsed. By default this admits ten 224 px tensors.
_VALUES_PER_ITEM = 128

_Shape = TypeVar("_Shape", bound=BaseModel)

# Its warnings quote the body.
logging.getLogger("python_multipart").setLevel(logging.CRITICAL)


@dataclass(frozen=True)
class Upload:
    name: str
    data: bytes


@dataclass(frozen=True)
class Body:
    fields: dict[str, Any]
    size: int

    def to(self, shape: type[_Shape]) -> _Shape:
        try:
            return shape.model_validate(self.fields)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            raise ServiceError(Code.INVALID, f"{first['loc'][0]}: {first['msg']}") from None


async def read_body(
    request: Request, limits: Limits, admission: Admission, peer: Peer, held: ExitStack
) -> Body:
    """Its room is kept until `held` closes."""
    headers = request.headers
    declared = None if "transfer-encoding" in headers else int(headers.get("content-length", 0))
    check_size(declared or 0, limits)
    arrived, chunks = io.BytesIO(), request.stream()

    async def read_past(size: int, transfer: Transfer | None = None) -> bool:
        """False if the body ends first."""
        now = asyncio.get_running_loop().time
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS) as timer:
                while arrived.tell() <= size:
                    if (chunk := await anext(chunks, None)) is None:
                        return False
                    arrived.write(chunk)
                    check_size(arrived.tell(), limits)
                    earned = len(chunk) / _SLOWEST_BYTES_PER_SECOND
                    timer.reschedule(min((timer.when() or 0) + earned, now() + _PATIENCE_SECONDS))
                    if transfer:
                        transfer.done = arrived.tell() / size
        except TimeoutError:
            raise Refusal(408, Code.TIMEOUT, "the body arrived too slowly", {"Connection": "close"}) from None
        return True

    if await read_past(_SMALL_BYTES):
        # A body of unknown length is taken for a photo. If it is more, it cannot wait: it would hold room meanwhile.
        for step, size in enumerate([declared] if declared else [_PHOTO_BYTES, limits.max_request_bytes]):
            held.enter_context(await admission.room_for_upload(size, peer, waits=not step))
            with admission.transfer(peer, is_upload=True) as transfer:
                if not await read_past(size, transfer):
                    break

    data = arrived.getvalue()
    # Anything else is taken for JSON, which `curl -d` sends under another name.
    if headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return Body(await _parse_form(headers, data, limits.max_items), len(data))
    return Body(_parse_json(data, limits.max_items * _VALUES_PER_ITEM), len(data))


def _parse_json(data: bytes, most_values: int) -> dict[str, Any]:
    if len(data) > most_values and _most_values_in(data) > most_values:
        raise ServiceError(Code.TOO_LARGE, f"the JSON has over {most_values:,} values (max_items)")
    try:
        try:
            fields = from_json(data)
        except ValueError:
            # Ten times slower on a photo, but it takes a byte-order mark and half a surrogate pair.
            fields = json.loads(data)
    except json.JSONDecodeError as error:
        raise ServiceError(Code.INVALID, f"the body is not JSON: {error}") from None
    except (ValueError, RecursionError):
        raise ServiceError(Code.INVALID, "the body is not JSON in UTF-8, or is nested too deeply") from None
    if not isinstance(fields, dict):
        raise ServiceError(Code.INVALID, "the body must be a JSON object")
    return fields


def _most_values_in(data: bytes) -> int:
    """Every value in a list or object follows one of three marks. Base64 has none, and `find` is quick to say so."""
    slices = [(mark, at, at + _SMALL_BYTES) for at in range(0, len(data), _SMALL_BYTES) for mark in b",[{"]
    return sum(data.count(*each) for each in slices if data.find(*each) >= 0)


class _InMemoryParser(MultiPartParser):
    spool_max_size = 0  # Never roll over to a temporary file.


async def _parse_form(headers: Headers, data: bytes, most_parts: int) -> dict[str, Any]:
    """A name that comes more than once gives a list."""
    parser = _InMemoryParser(
        headers, _in_slices(data), max_files=most_parts, max_fields=most_parts, max_part_size=len(data)
    )
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise ServiceError(Code.INVALID, f"cannot read the form: {error.message}") from None
    # The parser drops an unfinished last part without a word.
    if not data[-256:].rstrip().endswith(b"--"):
        raise ServiceError(Code.INVALID, "cannot read the form: its closing boundary is missing")
    values: dict[str, list[str | Upload]] = {}
    for name, part in form.multi_items():
        value = part if isinstance(part, str) else Upload(part.filename or "", await part.read())
        values.setdefault(name, []).append(value)
    await form.close()
    return {name: each[0] if len(each) == 1 else each for name, each in values.items()}


async def _in_slices(data: bytes) -> AsyncGenerator[bytes, None]:
    """The parser is written in Python, so other requests get a turn between slices."""
    for start in range(0, len(data), _SMALL_BYTES):
        yield data[start : start + _SMALL_BYTES]
        await asyncio.sleep(0)
