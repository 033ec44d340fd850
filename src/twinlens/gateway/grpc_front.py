"""Jina's gRPC protocol, as clients speak it: single calls and streams."""

import asyncio
from contextlib import nullcontext
from typing import Any

import grpc

from twinlens.gateway.guard import parse_within_limits
from twinlens.gateway.service import Service
from twinlens.runtime.rpc_server import RpcServer, metadata, read_one
from twinlens.system import metrics
from twinlens.system.budget import Budget
from twinlens.system.logs import as_service_error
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
from twinlens.wire.requests import write_model_info

# A stream holds at least two requests, so that the next is ready when one ends, and at most this many.
_MOST_AHEAD = 32


_Started = tuple[Request, float, asyncio.Future[Request]]


def grpc_server(service: Service) -> RpcServer:
    settings, front = service.settings, _Front(service)
    return RpcServer(
        "gateway",
        {UNARY_METHOD: front.unary, STREAM_METHOD: front.stream, DRY_RUN_METHOD: front.dry_run},
        key=settings.key,
        ready=lambda: service.problem is None,
        options={
            "grpc.max_receive_message_length": settings.max_request_bytes,
            # A fixed window: left to grow, it lets every slowed stream park megabytes in this process.
            "grpc.http2.bdp_probe": 0,
            "grpc.http2.lookahead_bytes": 256 * 1024,
            # Jina's clients ping every ten seconds, and a slowed stream sends nothing else.
            "grpc.http2.max_ping_strikes": 0,
        },
    )


class _Front:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def unary(self, context: Any) -> None:
        announced = metadata(context, IMAGE_BYTES_KEY) or ""
        with self._service.room_for_images(int(announced)) if announced.isdecimal() else nullcontext():
            data = await read_one(context)
        answer = self._service.call(*self._parse(data))
        del data
        await context.write((await answer).SerializeToString())

    async def dry_run(self, context: Any) -> None:
        problem = self._service.problem
        status = Status(code=FAILED if problem else 0, description=problem)
        await context.write(status.SerializeToString())

    async def stream(self, context: Any) -> None:
        """Replies keep the requests' order. A failed request gets a failed reply, and the stream goes on."""
        window = Budget()
        started: asyncio.Queue[_Started | None] = asyncio.Queue()
        reader = asyncio.create_task(self._start_each(context, window, started))
        reader.add_done_callback(lambda _: started.put_nowait(None))
        try:
            while entry := await started.get():
                header, share, answer = entry
                await context.write((await self._reply(header, answer)).SerializeToString())
                window.give_back(share)
            await reader
        finally:
            reader.cancel()
            while not started.empty():
                if entry := started.get_nowait():
                    entry[2].cancel()

    def _parse(self, data: bytes) -> tuple[Request, int]:
        return parse_within_limits(data, self._service.settings), len(data)

    async def _start_each(
        self, context: Any, window: Budget, started: asyncio.Queue[_Started | None]
    ) -> None:
        while entry := await self._start_next(context, window):
            started.put_nowait(entry)

    async def _start_next(self, context: Any, window: Budget) -> _Started | None:
        if (data := await context.read()) is grpc.aio.EOF:
            return None
        request, size = self._parse(data)
        del data
        header = Request(header=request.header)
        try:
            job = self._service.check(request, size)
        except ServiceError as error:
            await window.take(share := 1 / _MOST_AHEAD)
            refused: asyncio.Future[Request] = asyncio.get_running_loop().create_future()
            refused.set_exception(error)
            return header, share, refused
        filled = job.items / (2 * self._service.pipeline.depth(job.lane))
        await window.take(share := min(1 / 2, max(1 / _MOST_AHEAD, filled)))
        return header, share, await self._service.start_in_turn(job)

    async def _reply(self, failed: Request, answer: asyncio.Future[Request]) -> Request:
        try:
            return await answer
        except Exception as raised:
            error = as_service_error(raised, "gateway")
        metrics.ERRORS.labels("request", error.code).inc()
        failed.header.status.CopyFrom(Status(code=FAILED, description=error.message))
        failed.header.status.exception.name = error.code.value
        write_model_info(failed, self._service.info)
        return failed
