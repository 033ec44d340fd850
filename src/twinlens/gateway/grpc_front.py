"""Jina's gRPC protocol, as clients speak it: single calls and streams."""

import asyncio
from contextlib import ExitStack
from typing import Any, NamedTuple
from urllib.parse import unquote

import grpc

from twinlens.gateway.admission import Load
from twinlens.gateway.connections import Peer, to_peer
from twinlens.gateway.guard import check_size, parse_within_limits
from twinlens.gateway.service import Job, Service
from twinlens.runtime.rpc_server import RpcServer, metadata, read_one
from twinlens.system import metrics
from twinlens.system.budget import Budget
from twinlens.wire.errors import ServiceError
from twinlens.wire.messages import (
    DRY_RUN_METHOD,
    FAILED,
    IMAGE_BYTES_KEY,
    STREAM_METHOD,
    UNARY_METHOD,
    Request,
    Status,
)
from twinlens.wire.requests import ModelInfo, write_model_info

# A stream holds at least two requests, so that the next is ready when one ends, and at most this many.
_MOST_AHEAD = 32
# gRPC does not say how far a message has got, so one gets a part of the time that a message of this size gets.
_LONG_MESSAGE_BYTES = 32 << 20


class _Started(NamedTuple):
    # Becomes the reply if the request fails.
    blank: Request
    model: ModelInfo
    answer: asyncio.Future[Request]
    held: ExitStack


def grpc_server(service: Service) -> RpcServer:
    front = _Front(service)
    return RpcServer(
        "gateway",
        {UNARY_METHOD: front.unary, STREAM_METHOD: front.stream, DRY_RUN_METHOD: front.dry_run},
        key=service.settings.key,
        ready=lambda: service.problem is None,
        options={
            "grpc.max_receive_message_length": service.limits.max_request_bytes,
            # gRPC takes in new calls in order of arrival, so one connection must not be able to queue many.
            "grpc.max_concurrent_streams": 100,
            "grpc.http2.max_frame_size": (16 << 20) - 1,
            # A fixed window: left to grow, it lets every slowed stream park megabytes in this process.
            "grpc.http2.bdp_probe": 0,
            "grpc.http2.lookahead_bytes": 256 * 1024,
            # Jina's clients ping every ten seconds, and a slowed stream sends nothing else.
            "grpc.http2.max_ping_strikes": 0,
        },
    )


class _Front:
    def __init__(self, service: Service) -> None:
        self._service, self._admission = service, service.admission

    async def unary(self, context: Any) -> None:
        peer, size = _peer(context), metadata(context, IMAGE_BYTES_KEY) or ""
        with ExitStack() as held:
            # A request that announces its size is admitted, or refused, before it is read.
            announced = Load(1, 1, int(size)) if size.isdecimal() else None
            if announced:
                check_size(announced.size, self._service.limits)
                await self._admission.admit(announced, peer, held, waits=False)
                with self._admission.transfer(peer, done=min(1, announced.size / _LONG_MESSAGE_BYTES)):
                    job = await self._check(await read_one(context), peer)
            else:
                job = await self._check(await read_one(context), peer)
            if not announced or self._admission.share(job.load) > self._admission.share(announced):
                held.close()
                await self._admission.admit(job.load, peer, held, waits=False)
            await self._write(context, peer, (await self._service.run(job)).SerializeToString())

    async def dry_run(self, context: Any) -> None:
        problem = self._service.problem
        await context.write(Status(code=FAILED if problem else 0, description=problem).SerializeToString())

    async def stream(self, context: Any) -> None:
        """Replies keep the requests' order. A failed request gets a failed reply, and the stream goes on."""
        peer, started = _peer(context), asyncio.Queue[_Started | None]()
        reader = asyncio.create_task(self._start_each(context, peer, started))
        reader.add_done_callback(lambda _: started.put_nowait(None))
        try:
            while entry := await started.get():
                with entry.held:
                    await self._write(context, peer, await self._reply(entry))
            await reader
        finally:
            reader.cancel()
            # If the caller has gone, the reader's error has nobody to go to.
            reader.add_done_callback(_ignore_outcome)
            while not started.empty():
                if entry := started.get_nowait():
                    entry.held.close()

    async def _check(self, data: bytes, peer: Peer) -> Job:
        return await self._service.check(parse_within_limits(data, self._service.limits), len(data), peer)

    async def _write(self, context: Any, peer: Peer, reply: bytes) -> None:
        with self._admission.transfer(peer, done=min(1, len(reply) / _LONG_MESSAGE_BYTES)):
            await context.write(reply)

    async def _start_each(self, context: Any, peer: Peer, started: asyncio.Queue[_Started | None]) -> None:
        window = Budget()
        while entry := await self._start_next(context, peer, window):
            started.put_nowait(entry)

    async def _start_next(self, context: Any, peer: Peer, window: Budget) -> _Started | None:
        with ExitStack() as held:
            # Taken before the read, so that a stream which is ahead leaves its next request in the network.
            (await window.take(1 / _MOST_AHEAD)).release()
            if (data := await context.read()) is grpc.aio.EOF:
                return None
            request, size = parse_within_limits(data, self._service.limits), len(data)
            del data
            blank, model = Request(header=request.header), self._service.pipeline(None).info
            answer: asyncio.Future[Request]
            try:
                job = await self._service.check(request, size, peer)
                model = job.pipeline.info
                # Past two requests, a stream holds no more than keeps the devices busy, or than one large request.
                filled = job.load.items / (2 * job.pipeline.depth(job.load.kind))
                share = max(1 / _MOST_AHEAD, filled, 2.5 * self._admission.share(job.load))
                held.enter_context(await window.take(min(1 / 2, share)))
                await self._admission.admit(job.load, peer, held, waits=True)
                answer = asyncio.create_task(self._service.run(job))
            except ServiceError as error:
                held.close()
                held.enter_context(await window.take(1 / _MOST_AHEAD))
                answer = asyncio.get_running_loop().create_future()
                answer.set_exception(error.with_traceback(None))
            answer.add_done_callback(_ignore_outcome)
            held.callback(answer.cancel)
            return _Started(blank, model, answer, held.pop_all())

    async def _reply(self, entry: _Started) -> bytes:
        try:
            return (await entry.answer).SerializeToString()
        except Exception as raised:
            error = metrics.as_request_error(raised, "gateway")
        failed = entry.blank
        failed.header.status.CopyFrom(Status(code=FAILED, description=error.message))
        failed.header.status.exception.name = error.code.value
        write_model_info(failed, entry.model)
        return failed.SerializeToString()


def _peer(context: Any) -> Peer:
    """gRPC writes it as ipv4:127.0.0.1:50000, or as "unknown" once the caller has hung up."""
    host, _, port = unquote(context.peer()).partition(":")[2].rpartition(":")
    return to_peer(host, port or 0)


def _ignore_outcome(done: asyncio.Future[Any]) -> None:
    """Keeps asyncio from logging an error that nobody is left to read."""
    if not done.cancelled():
        done.exception()
