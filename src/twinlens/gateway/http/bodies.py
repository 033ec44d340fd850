"""Reads a request's body, as JSON or as a form, in bounded memory and time."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, ValidationError
from starlette.datastructures import Headers
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from twinlens.gateway.guard import check_size
from twinlens.gateway.http.replies import Refusal
from twinlens.pipeline.settings import Settings
from twinlens.system.budget import Budget
from twinlens.wire.errors import Code, ServiceError

# The HTTP server buffers this much for each connection anyway, so a search phrase never waits for room.
_SMALL_BYTES = 64 * 1024
# A body holds its room while it arrives, so it may not stall or trickle.
_PATIENCE_SECONDS = 30.0
_SLOWEST_BYTES_PER_SECOND = 8 * 1024
# A value takes as little as 2 bytes in JSON and 80 once parsed. By default this admits ten 224 px tensors.
_VALUES_PER_ITEM = 128
# A slice this long stays in the processor's cache.
_CACHED_BYTES = 256 * 1024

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


class Intake:
    """Bounds the bodies in memory. One that finds no room stays unread in the network until there is some."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._room = Budget()
        # As much on its way in as the service admits.
        self._capacity = 2 * settings.max_bytes_in_flight

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[Body]:
        with ExitStack() as held:
            yield await self._parse(request.headers, await self._receive(request, held))

    async def _receive(self, request: Request, held: ExitStack) -> bytearray:
        most = int(request.headers.get("content-length", self._settings.max_request_bytes))
        if "transfer-encoding" in request.headers:
            most = self._settings.max_request_bytes
        check_size(most, self._settings)
        data, chunks = bytearray(), request.stream()
        if not await self._fill(data, chunks, _SMALL_BYTES):
            await self._room.take(share := most / self._capacity)
            held.callback(self._room.give_back, share)
            await self._fill(data, chunks, most)
        return data

    async def _fill(self, data: bytearray, chunks: AsyncIterator[bytes], limit: int) -> bool:
        """Read until there are over `limit` bytes. True if the body ended first."""
        now = asyncio.get_running_loop().time
        deadline = now() + _PATIENCE_SECONDS
        try:
            async with asyncio.timeout_at(deadline) as timer:
                async for chunk in chunks:
                    data += chunk
                    check_size(len(data), self._settings)
                    if len(data) > limit:
                        return False
                    earned = len(chunk) / _SLOWEST_BYTES_PER_SECOND
                    timer.reschedule(deadline := min(deadline + earned, now() + _PATIENCE_SECONDS))
        except TimeoutError:
            raise Refusal(408, Code.TIMEOUT, "the body arrived too slowly", {"Connection": "close"}) from None
        return True

    async def _parse(self, headers: Headers, data: bytearray) -> Body:
        # Anything else is taken for JSON, which `curl -d` sends under another name.
        if headers.get("content-type", "").lower().startswith("multipart/form-data"):
            return Body(await _parse_form(headers, data, self._settings.max_items), len(data))
        return Body(_parse_json(data, self._settings.max_items * _VALUES_PER_ITEM), len(data))


def _parse_json(data: bytearray, most_values: int) -> dict[str, Any]:
    if len(data) > most_values and _most_values_in(data) > most_values:
        raise ServiceError(Code.TOO_LARGE, f"the JSON has over {most_values:,} values (max_items)")
    try:
        fields = json.loads(data)
    except json.JSONDecodeError as error:
        raise ServiceError(Code.INVALID, f"the body is not JSON: {error}") from None
    except (ValueError, RecursionError):
        raise ServiceError(Code.INVALID, "the body is not JSON in UTF-8, or is nested too deeply") from None
    if not isinstance(fields, dict):
        raise ServiceError(Code.INVALID, "the body must be a JSON object")
    return fields


def _most_values_in(data: bytearray) -> int:
    """Every value in a list or object follows one of three marks. `count` would take longer than the parser."""
    view = np.frombuffer(data, np.uint8)
    slices = np.array_split(view, 1 + len(view) // _CACHED_BYTES)
    return sum(int(np.count_nonzero(each == mark)) for each in slices for mark in b",[{")


class _InMemoryParser(MultiPartParser):
    spool_max_size = 0  # Never roll over to a temporary file.


async def _parse_form(headers: Headers, data: bytearray, most_parts: int) -> dict[str, Any]:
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


async def _in_slices(data: bytearray) -> AsyncGenerator[bytes, None]:
    """The parser is written in Python, so other requests get a turn between slices."""
    for start in range(0, len(data), _SMALL_BYTES):
        yield bytes(data[start : start + _SMALL_BYTES])
        await asyncio.sleep(0)
