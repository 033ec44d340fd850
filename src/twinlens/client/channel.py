"""Kept gRPC connections to one server, and calls on them that wait out a full or restarting server."""

import random
import threading
import time
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc

from ..wire.errors import Code, ServiceError
from ..wire.messages import IMAGE_BYTES_KEY, UNARY_METHOD, Request
from ..wire.requests import Capacity, read_capacity
from ..wire.rpc import CHANNEL_OPTIONS, from_rpc_error

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
# A server that has never answered is more likely misnamed than restarting.
_FIRST_CONTACT_SECONDS = 3.0
_CONNECT_SECONDS = 1.0
# The operating system gives each connection to a gateway at random, so it takes several to reach them all.
_CONNECTIONS_PER_GATEWAY = 4
_HEALTH_METHOD = "/grpc.health.v1.Health/Check"


class Channel:
    def __init__(
        self, server: str, api_key: str | None, ca_file: Any, timeout: float | None, retry_for: float
    ) -> None:
        url = urlsplit(server if "://" in server else f"grpc://{server}")
        if url.scheme not in ("grpc", "grpcs") or not url.hostname:
            raise ServiceError(
                Code.INVALID, f"{server!r} is not a gRPC address, such as grpc://127.0.0.1:51000"
            )
        self.target = url.netloc if url.port else f"{url.netloc}:{443 if url.scheme == 'grpcs' else 51000}"
        self.timeout = timeout
        self.retry_for = retry_for
        self.has_answered = False
        self.capacity = Capacity()
        self._metadata = [("authorization", api_key)] if api_key else []
        local = url.hostname in ("localhost", "127.0.0.1", "::1")
        # Until the server refuses a reference, as one in a container or behind a tunnel does.
        self.shares_memory = local
        options = (*CHANNEL_OPTIONS, ("grpc.enable_http_proxy", int(not local)))
        self._open = partial(grpc.insecure_channel, self.target, options)
        if url.scheme == "grpcs":
            credentials = grpc.ssl_channel_credentials(Path(ca_file).read_bytes() if ca_file else None)
            self._open = partial(grpc.secure_channel, self.target, credentials, options)
        self._connections = [_Connection(self._open())]
        self._lock, self._closed = threading.Lock(), False

    def submit(self, request: Request, has_images: bool) -> Future[Request]:
        """Cancelling the future cancels the call, and the server drops the work."""
        data = request.SerializeToString()
        announcement = [(IMAGE_BYTES_KEY, str(len(data)))] if has_images else []
        return _Call(self, self._least_busy(), data, self._metadata + announcement).reply

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for connection in self._connections:
            connection.close()

    def _least_busy(self) -> "_Connection":
        """A server with several gateways gets further connections, while those that exist are all in use."""
        most = 1 + _CONNECTIONS_PER_GATEWAY * (self.capacity.gateways - 1)
        with self._lock:
            best = min(self._connections, key=lambda connection: len(connection.calls))
            if best.calls and len(self._connections) < most and not self._closed:
                self._connections.append(best := _Connection(self._open()))
        return best


class _Connection:
    def __init__(self, channel: Any) -> None:
        self.calls: set[Future[Request]] = set()
        self.method = channel.unary_unary(UNARY_METHOD, response_deserializer=Request.FromString)
        self.close = channel.close
        self._health = channel.unary_unary(_HEALTH_METHOD)

    def reconnect(self) -> None:
        """gRPC advances a connection only while a call waits on it, and a call that fails at once never waits."""
        with suppress(grpc.RpcError, ValueError):
            self._health(b"", timeout=_CONNECT_SECONDS, wait_for_ready=True)


class _Call:
    def __init__(
        self, channel: Channel, connection: _Connection, data: bytes, metadata: list[tuple[str, str]]
    ) -> None:
        self.reply: Future[Request] = Future()
        self._channel, self._connection = channel, connection
        connection.calls.add(self.reply)
        self._data, self._metadata = data, metadata
        self._started = time.monotonic()
        self._pause = _FIRST_PAUSE
        self._step: Any = None
        self._send()
        self.reply.add_done_callback(self._release)

    def _send(self) -> None:
        limit = self._channel.timeout
        try:
            timeout = limit and max(0.001, limit - self._age)
            self._step = call = self._connection.method.future(self._data, timeout, self._metadata)
        except ValueError:
            self._settle(ServiceError(Code.UNAVAILABLE, "the client is closed"))
        else:
            call.add_done_callback(self._finished)

    def _retry(self, unreachable: bool) -> None:
        if unreachable:
            self._connection.reconnect()
        if not self.reply.done():
            self._send()

    @property
    def _age(self) -> float:
        return time.monotonic() - self._started

    def _finished(self, call: Any) -> None:
        if self.reply.done():
            return
        channel = self._channel
        if call.code() == grpc.StatusCode.OK:
            channel.has_answered = True
            channel.capacity = read_capacity(call.result())
            self._settle(call.result())
            return
        error = from_rpc_error(call)
        unreachable = error.message.startswith(("failed to connect", "DNS resolution failed"))
        patience = _FIRST_CONTACT_SECONDS if unreachable and not channel.has_answered else channel.retry_for
        if error.retryable and self._age < min(patience, channel.retry_for):
            self._step = timer = threading.Timer(
                random.uniform(0.5, 1.5) * self._pause, self._retry, [unreachable]
            )
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            timer.daemon = True
            timer.start()
        elif unreachable:
            self._settle(ServiceError(error.code, f"cannot reach a server at {channel.target}: {error}"))
        else:
            self._settle(error)

    def _settle(self, outcome: Request | ServiceError) -> None:
        # The caller may cancel at any moment.
        with suppress(InvalidStateError):
            if isinstance(outcome, ServiceError):
                self.reply.set_exception(outcome)
            else:
                self.reply.set_result(outcome)

    def _release(self, _: Future[Request]) -> None:
        self._connection.calls.discard(self.reply)
        if self._step is not None:
            self._step.cancel()
        # These sit in a reference cycle, which would keep every request's bytes until the collector runs.
        self._data, self._step = b"", None
