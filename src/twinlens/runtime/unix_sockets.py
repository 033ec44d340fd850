"""Calls between the gateway and a replica on the same Linux machine, at a fraction of gRPC's cost.

A connection carries one call at a time, and closing it cancels that. Any user can reach a socket that has no file,
so each end checks that the other is its own user.
"""

import asyncio
import os
import secrets
import socket
import struct
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from twinlens.runtime.streams import LOST
from twinlens.system.metrics import as_request_error
from twinlens.wire.errors import Code, ServiceError

# Before each message: its length, and which of these it is. An error's message is its text.
_HEADER, _KINDS = struct.Struct("QB"), (None, *Code)
_CREDENTIALS = struct.Struct("iII")


class _Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self._transport: Any = None
        self._received = bytearray()

    def connection_made(self, transport: Any) -> None:
        self._transport, own = transport, transport.get_extra_info("socket")
        _, user, _ = _CREDENTIALS.unpack(
            own.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        )
        if user != os.geteuid():
            transport.abort()

    def data_received(self, data: bytes) -> None:
        self._received += data
        if len(self._received) >= _HEADER.size:
            length, kind = _HEADER.unpack_from(self._received)
            if len(self._received) == _HEADER.size + length:
                message, self._received = memoryview(self._received)[_HEADER.size :], bytearray()
                self._take(bytes(message), _KINDS[kind])

    def _take(self, message: bytes, code: Code | None) -> None:
        raise NotImplementedError

    def _send(self, message: bytes, code: Code | None = None) -> None:
        self._transport.writelines((_HEADER.pack(len(message), _KINDS.index(code)), message))


class UnixStream(_Connection):
    """The gateway's end, which connects at its first call."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name
        self._reply: asyncio.Future[bytes] | None = None

    async def exchange(self, request: bytes) -> bytes:
        loop = asyncio.get_running_loop()
        if self._transport is None:
            # Connected here, since uvloop takes only a file's path. It succeeds or fails at once.
            with suppress(OSError), socket.socket(socket.AF_UNIX) as own:
                own.setblocking(False)
                own.connect(f"\0{self._name}")
                await loop.create_unix_connection(lambda: self, sock=own.dup())
        if self._transport is None or self._transport.is_closing():
            raise ServiceError(Code.UNAVAILABLE, LOST)
        self._reply = loop.create_future()
        self._send(request)
        try:
            return await self._reply
        finally:
            self._reply = None

    def cancel(self) -> None:
        if self._transport:
            self._transport.abort()

    def connection_lost(self, _: Exception | None) -> None:
        self._take(LOST.encode(), Code.UNAVAILABLE)

    def _take(self, message: bytes, code: Code | None) -> None:
        if self._reply and not self._reply.done():
            if code:
                self._reply.set_exception(ServiceError(code, message.decode()))
            else:
                self._reply.set_result(message)


class UnixServer:
    def __init__(self, stage: str, answer: Callable[[bytes], Awaitable[bytes]]) -> None:
        self.name = f"twinlens-{secrets.token_hex(16)}"
        self.stage, self.answer = stage, answer
        self.connections: set[_Served] = set()

    async def start(self) -> None:
        loop = asyncio.get_running_loop()
        self._server = await loop.create_unix_server(lambda: _Served(self), f"\0{self.name}", backlog=4096)

    async def drain(self, seconds: float) -> None:
        """A gateway closes each connection when it is idle, once it has heard that this replica is stopping."""
        self._server.close()
        if self.connections:
            await asyncio.wait([each.closed for each in self.connections], timeout=seconds)


class _Served(_Connection):
    def __init__(self, server: UnixServer) -> None:
        super().__init__()
        self._server = server
        self._call: asyncio.Task[None] | None = None
        self.closed = asyncio.Future[None]()
        server.connections.add(self)

    def connection_lost(self, _: Exception | None) -> None:
        self._server.connections.remove(self)
        self.closed.set_result(None)
        if self._call:
            self._call.cancel()

    def _take(self, message: bytes, code: Code | None) -> None:
        self._call = asyncio.create_task(self._reply(message))

    async def _reply(self, message: bytes) -> None:
        try:
            message, code = await self._server.answer(message), None
        except Exception as raised:
            error = as_request_error(raised, self._server.stage)
            message, code = error.message.encode(errors="backslashreplace"), error.code
        if not self._transport.is_closing():
            self._send(message, code)
