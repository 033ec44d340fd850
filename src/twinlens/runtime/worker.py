"""A replica's process: one stage behind a gRPC server."""

import asyncio
import json
import os
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NamedTuple

import grpc

from twinlens.model import Model
from twinlens.pipeline.settings import ModelSettings
from twinlens.pipeline.stages import build_stage
from twinlens.pipeline.topology import Deployment, Topology
from twinlens.runtime.auth import check_key, stage_key
from twinlens.runtime.deadline import Deadline
from twinlens.runtime.forwarding import Forwarder
from twinlens.runtime.ports import join_address, listen_on
from twinlens.runtime.replica import stage_metadata
from twinlens.runtime.rpc_server import METRICS_METHOD, WATCH_METHOD, RpcServer, metadata, write_metrics
from twinlens.runtime.unix_sockets import UnixServer
from twinlens.system import metrics
from twinlens.system.allocator import release_code_pages
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.messages import FINGERPRINT_KEY, UNARY_METHOD, Request
from twinlens.wire.requests import parse_request

_REPORT_SECONDS = 1.0
_TICK_SECONDS = 0.5
# Beyond the request itself, whose texts split's reply holds twice: an item's vector, tags and scores.
_BYTES_PER_ITEM = 16 * 1024


class ReplicaPlan(NamedTuple):
    # Such as "encode/rep-1".
    name: str
    deployment: Deployment
    # With this replica's own back end and share of the threads.
    settings: ModelSettings
    # Found once, at the start, so that a restarted replica has the same whatever became of its checkpoint.
    model: Model | None
    host: str
    port: int


class Worker:
    def __init__(self, topology: Topology, plan: ReplicaPlan) -> None:
        self._server_settings, limits, entry = topology.server, topology.limits, plan.deployment.entry
        self._name, self._address = plan.name, join_address(plan.host, plan.port)
        self._stopping = asyncio.Event()
        self._metrics_site: Any = None

        os.environ.update(entry.env)
        # Our own stages run without Jina, which would add a second to each start.
        if entry.role:
            self._stage = build_stage(entry.role, plan.settings, limits, plan.model)
            self._process: Callable[[Request], Coroutine[Any, Any, None]] = self._stage.process
            if not entry.own_class or entry.py_modules:
                from twinlens.runtime.jina_executor import load_subclass

                self._process = load_subclass(entry, topology.folder, plan.name, self._stage)
        else:
            from twinlens.runtime.jina_executor import UsersExecutor

            self._stage = UsersExecutor(entry, topology.folder, plan.name, entry.replicas or 1)
            self._process = self._stage.process
        self._status = {"name": plan.name, "stage": entry.role or entry.name, **self._stage.status()}
        self._forwarder: Forwarder | None = None
        if entry.role == "preprocess" and (spec := self._stage.spec):
            self._forwarder = Forwarder(stage_metadata(topology.server.key, spec.fingerprint))
        self._unix_server: UnixServer | None = None
        if sys.platform == "linux" and not topology.server.stage:
            self._unix_server = UnixServer(entry.name, lambda data: self._answer(parse_request(data)))
            self._status["socket"] = self._unix_server.name
        self._deadline = Deadline(
            entry.name,
            limits.stall_timeout,
            lambda: self._stage.is_working,
            can_cancel=entry.role is not None,
        )

        largest = 2 * limits.max_request_bytes + limits.max_items * _BYTES_PER_ITEM
        self._server = RpcServer(
            entry.name,
            {UNARY_METHOD: self._answer_each, WATCH_METHOD: self._watch, METRICS_METHOD: write_metrics},
            key=stage_key(topology.server.key),
            ready=self._is_ready,
            options={"grpc.max_receive_message_length": min(largest, 2**31 - 1)},
        )

    async def start(self) -> None:
        if self._unix_server:
            await self._unix_server.start()
        await self._server.start(self._address)
        self._ticker = asyncio.create_task(self._tick())
        if self._server_settings.stage:
            await self._serve_metrics()

    def report(self) -> dict[str, Any]:
        return self._status

    def fault(self) -> str | None:
        return self._stage.fault() or self._deadline.fault

    async def stop(self) -> None:
        self._stopping.set()
        seconds = self._server_settings.drain_timeout
        await asyncio.gather(*(each.drain(seconds) for each in (self._server, self._unix_server) if each))
        if self._metrics_site:
            await self._metrics_site.cleanup()
        await self._stage.close()

    async def _tick(self) -> None:
        is_unloaded = False
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._deadline.tick(_TICK_SECONDS)
            if self._forwarder:
                await self._forwarder.drop_unused()
            was_unloaded, is_unloaded = is_unloaded, self._stage.is_unloaded
            if is_unloaded and not was_unloaded:
                release_code_pages()

    async def _answer_each(self, context: Any) -> None:
        """The gateway keeps the stream open for its next request."""
        while await self._answer_next(context):
            pass

    async def _answer_next(self, context: Any) -> bool:
        if (data := await context.read()) is grpc.aio.EOF:
            return False
        request = parse_request(data)
        del data
        self._check_fingerprint(context)
        await context.write(await self._answer(request))
        return True

    async def _answer(self, request: Request) -> bytes:
        with metrics.STAGE_SECONDS.time():
            await self._deadline.run(self._process(request))
        if self._forwarder and request.header.target_executor:
            return await self._forwarder.forward(request)
        return request.SerializeToString()

    async def _watch(self, context: Any) -> None:
        self._check_fingerprint(context)
        while self._is_ready():
            await context.write(json.dumps(self._status).encode())
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), _REPORT_SECONDS)

    def _is_ready(self) -> bool:
        return not self._stopping.is_set() and self.fault() is None

    def _check_fingerprint(self, context: Any) -> None:
        asked, spec = metadata(context, FINGERPRINT_KEY), self._stage.spec
        if spec and asked != spec.fingerprint:
            message = f"its model's fingerprint is {spec.fingerprint}, and the gateway's is {asked}"
            raise ServiceError(Code.UNAVAILABLE, message)

    async def _serve_metrics(self) -> None:
        """A stage that runs alone is scraped directly."""
        from aiohttp import web

        settings = self._server_settings

        async def page(request: web.Request) -> web.Response:
            try:
                check_key(settings.key, request.headers.get("authorization"))
            except ServiceError as error:
                return web.Response(text=error.message, status=error.status.http)
            body = metrics.page({self._name: metrics.snapshot()})
            return web.Response(body=body, headers={"Content-Type": metrics.CONTENT_TYPE})

        app = web.Application()
        app.router.add_get("/metrics", page)
        self._metrics_site = web.AppRunner(app, access_log=None)
        await self._metrics_site.setup()
        await web.SockSite(self._metrics_site, listen_on(settings.host, settings.http_port)).start()
