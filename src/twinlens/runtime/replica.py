"""One replica of a stage, as its caller sees it."""

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from twinlens.runtime.auth import stage_key
from twinlens.runtime.rpc_server import METRICS_METHOD, WATCH_METHOD
from twinlens.runtime.streams import GrpcStream, Stream, Streams
from twinlens.runtime.unix_sockets import UnixStream
from twinlens.system.logs import log
from twinlens.wire.messages import FINGERPRINT_KEY, UNARY_METHOD
from twinlens.wire.rpc import CHANNEL_OPTIONS, from_rpc_error

Metadata = tuple[tuple[str, str], ...]

# A replica reports every second. After this long without a report, its calls go elsewhere.
_SILENCE_SECONDS = 5.0
_RECONNECT_SECONDS = 0.05
# A replica that looked slow gets no work, and so no new timing, unless the old one expires.
_TIMING_LIFETIME_SECONDS = 10.0


def stage_metadata(key: str | None, fingerprint: str = "") -> Metadata:
    return (FINGERPRINT_KEY, fingerprint), ("authorization", stage_key(key) or "")


def open_channel(address: str) -> Any:
    return grpc.aio.insecure_channel(address, (*CHANNEL_OPTIONS, ("grpc.enable_http_proxy", 0)))


async def read_metrics(channel: Any, metadata: Metadata) -> bytes:
    """Nothing, from a process that does not answer."""
    try:
        return await channel.unary_unary(METRICS_METHOD)(b"", metadata=metadata, timeout=2)
    except grpc.aio.AioRpcError:
        return b""


class Replica:
    def __init__(self, stage: str, address: str, metadata: Metadata, on_change: Callable[[], None]) -> None:
        self.address = address
        # The replica's latest report, or None while it takes no work.
        self.status: dict[str, Any] | None = None
        self.problem = "it has not started"
        self.items_in_flight = 0
        self._stage = stage
        self._metadata = metadata
        self._on_change = on_change
        self._timings: dict[str, tuple[float, float]] = defaultdict(lambda: (0.0, -_TIMING_LIFETIME_SECONDS))
        self._channel = open_channel(address)
        self._streams = Streams(self._open_stream)
        self._watcher = asyncio.create_task(self._watch())

    def seconds_per_item(self, kind: str) -> float | None:
        seconds, measured = self._timings[kind]
        return seconds if time.monotonic() - measured < _TIMING_LIFETIME_SECONDS else None

    async def call(self, request: bytes) -> bytes:
        return await self._streams.call(request)

    @contextmanager
    def working_on(self, kind: str, items: int) -> Iterator[None]:
        """Counts them as in flight, and learns from the time that they take."""
        self.items_in_flight += items
        queued, started = self.items_in_flight, time.monotonic()
        try:
            yield
        finally:
            self.items_in_flight -= items
        now = time.monotonic()
        seconds = (now - started) / queued
        self._timings[kind] = (0.7 * (self.seconds_per_item(kind) or seconds) + 0.3 * seconds, now)

    async def metrics(self) -> bytes:
        return await read_metrics(self._channel, self._metadata)

    def set_down(self, problem: str) -> None:
        """Send it no more work until its next report."""
        if self.status is not None:
            log.warning("%s at %s takes no work: %s", self._stage, self.address, problem)
        self.status, self.problem = None, problem
        self._streams.keep(False)
        self._on_change()

    async def close(self) -> None:
        self._watcher.cancel()
        self._streams.keep(False)
        self._streams.abandon()
        await self._channel.close()

    def _open_stream(self) -> Stream:
        if name := (self.status or {}).get("socket"):
            return UnixStream(name)
        return GrpcStream(self._channel.stream_stream(UNARY_METHOD)(metadata=self._metadata))

    async def _watch(self) -> None:
        while True:
            reports = self._channel.unary_stream(WATCH_METHOD)(b"", metadata=self._metadata)
            try:
                while report := await asyncio.wait_for(reports.read(), _SILENCE_SECONDS):
                    status = json.loads(report)
                    # A cluster can give a departed pod's address to another stage while DNS still lists it.
                    if status["stage"] != self._stage:
                        self.set_down(f"its address now belongs to {status['name']}")
                        continue
                    self.status = status
                    self._streams.keep(True)
                    self._on_change()
                # It finishes the calls that it has.
                self.set_down("it is shutting down")
            except TimeoutError:
                self.set_down("it has stopped answering")
                self._streams.abandon()
            except grpc.aio.AioRpcError as failure:
                self.set_down(from_rpc_error(failure).message)
            await asyncio.sleep(_RECONNECT_SECONDS)
