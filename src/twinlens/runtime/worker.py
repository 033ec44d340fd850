"""A replica's process: one Jina executor behind a gRPC server.

Jina's own server is not used. It unpickles `docs_bytes`, sends tracebacks to the caller, hands out
environment variables, reads snapshot files on request, always reports itself healthy, and drops calls on shutdown.
"""

import asyncio
import json
import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc
from aiohttp import web
from jina.serve.runtimes.worker.request_handling import WorkerRequestHandler
from jina.types.request.data import DataRequest
from prometheus_client import CONTENT_TYPE_LATEST

from twinlens.executors import Stage
from twinlens.executors.base import current_settings
from twinlens.pipeline.topology import ReplicaPlan
from twinlens.runtime.auth import check_key, stage_key
from twinlens.runtime.ports import join_address, listen_on
from twinlens.runtime.rpc_server import METRICS_METHOD, WATCH_METHOD, RpcServer, metadata, write_metrics
from twinlens.system import metrics
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.messages import FINGERPRINT_KEY, UNARY_METHOD
from twinlens.wire.requests import parse_request

_REPORT_SECONDS = 1.0
# Beyond the request itself, whose texts split's reply holds twice: an item's vector, notes and scores.
_BYTES_PER_ITEM = 16 * 1024


class Worker:
    def __init__(self, plan: ReplicaPlan, host: str, port: int) -> None:
        self._settings = settings = plan.settings
        self._name = plan.args.name
        self._stopping = asyncio.Event()
        self._metrics_site: web.AppRunner | None = None

        os.environ.update({name: str(value) for name, value in (plan.args.env or {}).items()})
        current_settings.set(settings)
        # The supervisor reports a failure to load, in one line.
        silent = logging.Logger(self._name, logging.CRITICAL + 1)
        self._handler = WorkerRequestHandler(plan.args, silent, deployment_name=plan.stage)
        # Jina makes this folder for snapshots, and never removes it.
        Path(self._handler._snapshot_parent_directory).rmdir()
        executor = self._handler._executor
        self._stage = executor if isinstance(executor, Stage) else None
        endpoints = [name for name in executor.requests if name.startswith("/") and name != "/default"]
        self._status = {
            "name": self._name,
            "endpoints": endpoints,
            **(self._stage.status() if self._stage else {}),
        }

        largest = 2 * settings.max_request_bytes + settings.max_items * _BYTES_PER_ITEM
        self._address = join_address(host, port)
        self._server = RpcServer(
            plan.stage,
            {UNARY_METHOD: self._process, WATCH_METHOD: self._watch, METRICS_METHOD: write_metrics},
            key=stage_key(settings.key),
            ready=self._is_ready,
            options={"grpc.max_receive_message_length": min(largest, 2**31 - 1)},
        )

    async def start(self) -> None:
        await self._server.start(self._address)
        if self._settings.stage:
            await self._serve_metrics()

    def report(self) -> dict[str, Any]:
        return self._status

    def fault(self) -> str | None:
        return self._stage.fault() if self._stage else None

    async def stop(self) -> None:
        self._stopping.set()
        await self._server.drain(self._settings.drain_timeout)
        if self._metrics_site:
            await self._metrics_site.cleanup()
        if self._stage:
            await self._stage.aclose()
        await self._handler.close()

    async def _process(self, context: Any) -> None:
        """The gateway keeps the stream open for its next request."""
        while await self._answer_next(context):
            pass

    async def _answer_next(self, context: Any) -> bool:
        if (data := await context.read()) is grpc.aio.EOF:
            return False
        request = parse_request(data)
        del data
        self._check_fingerprint(context)
        with metrics.STAGE_SECONDS.time():
            if self._stage:
                await self._stage.process(request)
            else:
                request = (await self._handler.handle([DataRequest(request.SerializeToString())])).proto
        await context.write(request.SerializeToString())
        return True

    async def _watch(self, context: Any) -> None:
        self._check_fingerprint(context)
        while self._is_ready():
            await context.write(json.dumps(self._status).encode())
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), _REPORT_SECONDS)

    def _is_ready(self) -> bool:
        return not self._stopping.is_set() and self.fault() is None

    def _check_fingerprint(self, context: Any) -> None:
        asked = metadata(context, FINGERPRINT_KEY)
        if self._stage and asked != (own := self._stage.model.spec.fingerprint):
            raise ServiceError(
                Code.UNAVAILABLE, f"its model's fingerprint is {own}, and the gateway's is {asked}"
            )

    async def _serve_metrics(self) -> None:
        """A stage that runs alone is scraped directly."""

        async def page(request: web.Request) -> web.Response:
            try:
                check_key(self._settings.key, request.headers.get("authorization"))
            except ServiceError as error:
                return web.Response(text=error.message, status=error.status.http)
            body = metrics.page({self._name: metrics.snapshot()})
            return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

        app = web.Application()
        app.router.add_get("/metrics", page)
        self._metrics_site = web.AppRunner(app, access_log=None)
        await self._metrics_site.setup()
        await web.SockSite(
            self._metrics_site, listen_on(self._settings.host, self._settings.http_port)
        ).start()
