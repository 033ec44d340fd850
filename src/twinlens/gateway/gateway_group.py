"""Gateways that share the public ports. A scrape reaches any one of them, which asks the rest."""

import asyncio
from collections.abc import Mapping

from twinlens.runtime.auth import stage_key
from twinlens.runtime.replica import open_channel, read_metrics, stage_metadata
from twinlens.runtime.rpc_server import METRICS_METHOD, RpcServer, write_metrics
from twinlens.system import metrics


class GatewayGroup:
    def __init__(self, name: str, addresses: Mapping[str, str], key: str | None) -> None:
        """`addresses` has each gateway's private address by its name, and is empty if there is only one."""
        self.name, self._address, self._key = name, addresses.get(name), stage_key(key)
        self._metadata = stage_metadata(key)
        self._others = {other: open_channel(at) for other, at in addresses.items() if other != name}
        self._server: RpcServer | None = None

    @property
    def size(self) -> int:
        return 1 + len(self._others)

    async def start(self) -> None:
        if self._address:
            methods = {METRICS_METHOD: write_metrics}
            self._server = RpcServer("gateway", methods, key=self._key, ready=lambda: True, options={})
            await self._server.start(self._address)

    async def snapshots(self) -> dict[str, bytes]:
        """Every gateway's metrics, by name."""
        theirs = await asyncio.gather(
            *(read_metrics(channel, self._metadata) for channel in self._others.values())
        )
        return {self.name: metrics.snapshot(), **dict(zip(self._others, theirs, strict=True))}

    async def close(self) -> None:
        await asyncio.gather(*(channel.close() for channel in self._others.values()))
        if self._server:
            await self._server.drain(0)
