"""Calls to one replica, each on a stream that is kept for the next. A new gRPC call would double a hop's cost."""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

import grpc

from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.rpc import from_rpc_error

_MOST_IDLE = 32
LOST = "its connection was lost"


class Stream(Protocol):
    async def exchange(self, request: bytes) -> bytes: ...

    def cancel(self) -> None: ...


class Streams:
    """A stream carries one request at a time, so none waits behind another, and each can be cancelled."""

    def __init__(self, open_stream: Callable[[], Stream]) -> None:
        self._open_stream = open_stream
        self._idle: list[Stream] = []
        self._busy: set[Stream] = set()
        self._keeping = False

    async def call(self, request: bytes) -> bytes:
        stream = self._idle.pop() if self._idle else self._open_stream()
        self._busy.add(stream)
        reusable = False
        try:
            reply = await stream.exchange(request)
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


class GrpcStream:
    def __init__(self, call: Any) -> None:
        self._call = call

    async def exchange(self, request: bytes) -> bytes:
        try:
            await self._call.write(request)
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
            # gRPC calls a failed write an internal error, whatever its cause.
            raise ServiceError(Code.UNAVAILABLE, LOST) from None
        try:
            reply = await self._call.read()
        except grpc.aio.AioRpcError as failure:
            raise from_rpc_error(failure) from None
        if reply is grpc.aio.EOF:
            raise ServiceError(Code.UNAVAILABLE, LOST)
        return reply

    def cancel(self) -> None:
        self._call.cancel()
