"""Closes callers' connections. Neither gRPC nor uvicorn offers that, so this finds their sockets itself."""

import asyncio
import os
import resource
import socket
import struct
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from twinlens.system.logs import log

# The caller's host and port.
Peer = tuple[str, int]

_MOST_DESCRIPTORS = 8192
_CHECK_SECONDS = 0.25
_LOG_SECONDS = 60.0
# In Linux's tcp_info: the milliseconds since data was last sent, and last received.
_LAST_DATA = struct.Struct("44xI4xI")


def to_peer(host: str, port: int | str) -> Peer:
    return host.strip("[]").removeprefix("::ffff:"), int(port)


class Connections:
    def __init__(self, ports: Collection[int]) -> None:
        self._ports = ports
        self._busy: Counter[Peer] = Counter()
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._descriptors = (
            _MOST_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _MOST_DESCRIPTORS)
        )
        resource.setrlimit(resource.RLIMIT_NOFILE, (self._descriptors, hard))

    @contextmanager
    def busy(self, peer: Peer) -> Iterator[None]:
        """A caller is silent while it waits for us, which must not count against it."""
        self._busy[peer] += 1
        try:
            yield
        finally:
            self._busy[peer] -= 1
            if not self._busy[peer]:
                del self._busy[peer]

    def close(self, peers: Collection[Peer]) -> None:
        """The socket's owner sees the caller hang up, and drops all that it holds for it."""
        for peer, connection in self._accepted():
            if peer in peers:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    async def keep_room(self) -> None:
        """Whenever half the descriptors are in use, close the connections that have been silent longest."""
        log_at, now = 0.0, asyncio.get_running_loop().time
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            if _lowest_free_descriptor() < self._descriptors // 2:
                continue
            idle = {peer: _silence(each) for peer, each in self._accepted() if peer not in self._busy}
            if oldest := sorted(idle, key=idle.__getitem__)[self._descriptors // 4 :]:
                self.close(set(oldest))
                if now() > log_at:
                    log_at = now() + _LOG_SECONDS
                    log.warning("closed %d idle connections, to leave room for new ones", len(oldest))

    def _accepted(self) -> Iterator[tuple[Peer, socket.socket]]:
        # Listing or duplicating the descriptors would need a free one.
        for descriptor in range(self._descriptors):
            with suppress(OSError):
                connection = socket.socket(fileno=descriptor)
                try:
                    if connection.family != socket.AF_UNIX and connection.getsockname()[1] in self._ports:
                        yield to_peer(*connection.getpeername()[:2]), connection
                finally:
                    connection.detach()


def _lowest_free_descriptor() -> float:
    try:
        os.close(descriptor := os.open(os.devnull, os.O_RDONLY))
    except OSError:
        return float("inf")
    return descriptor


def _silence(connection: socket.socket) -> int:
    """Other systems than Linux do not say, and there the order is that of the descriptors."""
    with suppress(AttributeError, OSError):
        return min(
            _LAST_DATA.unpack(connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_DATA.size))
        )
    return 0
