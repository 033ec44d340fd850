"""The gateway's process: both fronts on one service."""

import asyncio
from typing import Any

import uvicorn

from twinlens.gateway.admission import Admission
from twinlens.gateway.connections import Connections
from twinlens.gateway.gateway_group import GatewayGroup
from twinlens.gateway.grpc_front import grpc_server
from twinlens.gateway.http import create_app
from twinlens.gateway.service import Service
from twinlens.pipeline.topology import Topology
from twinlens.runtime.launcher import GatewayPlan
from twinlens.runtime.ports import join_address, listen_on


class _HttpServer(uvicorn.Server):
    def install_signal_handlers(self) -> None:
        """The supervisor decides when to stop."""


class Gateway:
    def __init__(self, topology: Topology, plan: GatewayPlan) -> None:
        self._settings = settings = topology.server
        self._group = GatewayGroup(plan.name, plan.gateways, settings.key)
        self._connections = Connections([settings.port, settings.http_port])
        self._service = Service(topology, plan, Admission(topology.limits, self._connections), self._group)
        self._grpc = grpc_server(self._service)
        self._http = _HttpServer(
            uvicorn.Config(
                create_app(self._service),
                log_config=None,
                log_level="critical",
                lifespan="off",
                ws="none",
                server_header=False,
                # A caller is known by its connection, which a proxy's headers would hide.
                proxy_headers=False,
                timeout_keep_alive=75,
                timeout_graceful_shutdown=round(settings.drain_timeout),
                ssl_certfile=settings.tls_cert,
                ssl_keyfile=str(settings.tls_key) if settings.tls_key else None,
            )
        )

    async def start(self) -> None:
        settings = self._settings
        key, certificate = settings.tls_key, settings.tls_cert
        tls = (key.read_bytes(), certificate.read_bytes()) if key and certificate else None
        await self._group.start()
        if not self._service.on_demand:
            await self._grpc.start(join_address(settings.host, settings.port), tls)
        self._http_task = asyncio.create_task(
            self._http.serve([listen_on(settings.host, settings.http_port)])
        )
        duties = self._connections.keep_room(), self._service.admission.drop_slow_callers()
        self._tasks = [self._http_task, *map(asyncio.create_task, duties)]

    def report(self) -> dict[str, Any] | None:
        return {"name": self._group.name} if self._service.has_started and self._http.started else None

    def fault(self) -> str | None:
        return next(
            (f"one of its tasks has ended: {task.exception()!r}" for task in self._tasks if task.done()), None
        )

    async def stop(self) -> None:
        self._service.draining = self._http.should_exit = True
        await asyncio.gather(self._grpc.drain(self._settings.drain_timeout), self._http_task)
        await asyncio.gather(self._service.close(), self._group.close())
