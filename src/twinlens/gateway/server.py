"""The gateway's process: both fronts on one service."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

import uvicorn

from twinlens.gateway.grpc_front import grpc_server
from twinlens.gateway.http import create_app
from twinlens.gateway.service import Service
from twinlens.gateway.siblings import Siblings
from twinlens.pipeline.settings import Settings
from twinlens.runtime.ports import join_address, listen_on


class _HttpServer(uvicorn.Server):
    def install_signal_handlers(self) -> None:
        """The supervisor decides when to stop."""


class Gateway:
    def __init__(
        self, name: str, settings: Settings, stages: Mapping[str, Sequence[str]], gateways: Mapping[str, str]
    ) -> None:
        self._settings = settings
        self._siblings = Siblings(name, gateways, settings.key)
        self._service = Service(settings, settings.load_model().spec, stages, self._siblings)
        self._grpc = grpc_server(self._service)
        self._http = _HttpServer(
            uvicorn.Config(
                create_app(self._service),
                log_config=None,
                log_level="critical",
                lifespan="off",
                ws="none",
                server_header=False,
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
        await self._siblings.start()
        await self._grpc.start(join_address(settings.host, settings.port), tls)
        listener = listen_on(settings.host, settings.http_port)
        self._http_task = asyncio.create_task(self._http.serve([listener]))

    def report(self) -> dict[str, Any] | None:
        # Stages that run apart come and go on their own.
        complete = self._settings.stage or all(pool.complete for pool in self._service.pipeline.pools)
        info = self._service.info
        return (
            {"model": info.model, "fingerprint": info.fingerprint}
            if complete and self._http.started
            else None
        )

    def fault(self) -> str | None:
        return "its HTTP server has stopped" if self._http_task.done() else None

    async def stop(self) -> None:
        self._service.draining = self._http.should_exit = True
        await asyncio.gather(self._grpc.drain(self._settings.drain_timeout), self._http_task)
        await asyncio.gather(self._service.close(), self._siblings.close())
