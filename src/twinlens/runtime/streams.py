"""Calls to one replica, each on a stream that is kept for the next. A new gRPC call would double a hop's cost."""

import asyncio
from collections.abc import Callable
from typing import Any

import grpc

from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.rpc import from_rpc_error

_MOST_IDLE = 32
_LOST = "its connection was lost"


class Streams:
    """A stream carries one request at a time, so none waits behind another, and each can be cancelled."""

    def __init__(self, open_stream: Callable[[], Any]) -> None:
        self._open_stream = open_stream
        self._idle: list[Any] = []
        self._busy: set[Any] = set()
        self._keeping = False

    async def call(self, request: bytes) -> bytes:
        stream = self._idle.pop() if self._idle else self._open_stream()
        self._busy.add(stream)
        reusable = False
        try:
            reply = await _exchange(stream, request)
            reusable = self._keeping and len(self._idle) < _MOST_IDLE
        except asyncio.CancelledError:
            if stream in self._busy:
                raise
            raise ServiceError(Code.UNAVAILABLE, "it has stopped answering") from None
        finally:
            self._busy.discard(stream)
            if reusable:
                self._idle.append(stream)
            else:
                stream.cancel()
        return reply

    def keep(self, keeping: bool) -> None:
        """A replica that is shutting down waits for its streams to end, and a restarted one has none."""
        self._keeping = keeping
        while self._idle and not keeping:
            self._idle.pop().cancel()

    def abandon(self) -> None:
        """Fail the calls in flight."""
        while self._busy:
            self._busy.pop().cancel()


async def _exchange(stream: Any, request: bytes) -> bytes:
    try:
        await stream.write(request)
    except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
        # gRPC calls a failed write an internal error, whatever its cause.
        raise ServiceError(Code.UNAVAILABLE, _LOST) from None
    try:
        reply = await stream.read()
    except grpc.aio.AioRpcError as failure:
        raise from_rpc_error(failure) from None
    if reply is grpc.aio.EOF:
        raise ServiceError(Code.UNAVAILABLE, _LOST)
    return reply
