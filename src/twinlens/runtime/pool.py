"""The replicas of one stage: which of them gets a call, and what happens when it is lost."""

import asyncio
import ipaddress
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from twinlens.pipeline.flow_file import Role
from twinlens.pipeline.link import CallLost, Message, as_request
from twinlens.runtime.ports import join_address
from twinlens.runtime.replica import Metadata, Replica
from twinlens.system import metrics
from twinlens.wire.errors import Code, ServiceError

_LOOKUP_SECONDS = 1.0


class Pool:
    """A `Link` to replicas that are reached by gRPC."""

    def __init__(
        self, name: str, role: Role | None, targets: Sequence[str], metadata: Metadata, restart_wait: float
    ) -> None:
        """Each target is host:port, and each address of the host is a replica."""
        self.name, self.role = name, role
        # Those that a user's executor adds. They are remembered while it restarts.
        self.endpoints: set[str] = set()
        self.losses = 0
        # The stage to which this one's replicas send pixels themselves. See `Forwarder`.
        self.onward: Pool | None = None
        self._serves_all = True
        self._targets = targets
        self._metadata = metadata
        self._restart_wait = restart_wait
        self._replicas: dict[str, Replica] = {}
        self._has_ready = asyncio.Event()
        self._follower = asyncio.create_task(self._follow())

    @property
    def ready(self) -> list[Replica]:
        return [replica for replica in self._replicas.values() if replica.status is not None]

    @property
    def statuses(self) -> list[dict[str, Any]]:
        return [replica.status for replica in self._replicas.values() if replica.status is not None]

    @property
    def problem(self) -> str:
        cause = next((replica.problem for replica in self._replicas.values()), "none was found")
        return f"no {self.name} replica is ready: {cause}"

    def serves(self, endpoint: str) -> bool:
        return self._serves_all or endpoint in self.endpoints

    def spread(self, kind: str) -> float:
        timings = [seconds for replica in self.ready if (seconds := replica.seconds_per_item(kind))]
        return max(timings) / min(timings) if timings else 1.0

    async def wait_ready(self) -> list[Replica]:
        if not self.ready:
            try:
                async with asyncio.timeout(self._restart_wait):
                    while not self.ready:
                        await self._has_ready.wait()
            except TimeoutError:
                raise ServiceError(Code.UNAVAILABLE, self.problem) from None
        return self.ready

    async def call(self, message: Message, kind: str, items: int, attempts: int) -> bytes:
        if not (self.onward and self.onward.ready and kind != "text"):
            return await self._call(message, kind, items, attempts)
        target = _soonest(self.onward.ready, kind, items)
        (request := as_request(message)).header.target_executor = target.address
        with target.working_on(kind, items):
            return await self._call(request, kind, items, attempts)

    async def _call(self, message: Message, kind: str, items: int, attempts: int) -> bytes:
        request = message if isinstance(message, bytes) else message.SerializeToString()
        while True:
            replica = _soonest(await self.wait_ready(), kind, items)
            try:
                with replica.working_on(kind, items):
                    return await replica.call(request)
            except ServiceError as error:
                if error.code not in (Code.UNAVAILABLE, Code.TIMEOUT):
                    raise
                self.losses += 1
                replica.set_down(error.message)
                # Sent again, it would hang another replica for as long.
                if error.code is Code.TIMEOUT:
                    raise CallLost(error.code, error.message) from None
                metrics.RETRIES.labels(self.name).inc()
                attempts -= 1
                if not attempts:
                    raise CallLost(
                        Code.UNAVAILABLE, f"{self.name} stopped each time it had this input"
                    ) from None

    async def close(self) -> None:
        self._follower.cancel()
        await asyncio.gather(*(replica.close() for replica in self._replicas.values()))

    def _changed(self) -> None:
        metrics.READY_REPLICAS.labels(self.name).set(len(self.ready))
        for status in self.statuses:
            self.endpoints.update(status.get("endpoints", ()))
            self._serves_all = status.get("serves_all", True)
        if self.ready:
            self._has_ready.set()
        else:
            self._has_ready.clear()

    async def _follow(self) -> None:
        while True:
            found = [address for target in self._targets for address in await _addresses(target)]
            for address in found:
                if address not in self._replicas:
                    self._replicas[address] = Replica(
                        self.role or self.name, address, self._metadata, self._changed
                    )
            # Only the replica's own silence removes it, so that a failed look-up costs nothing.
            for address, replica in list(self._replicas.items()):
                if address not in found and replica.status is None and not replica.items_in_flight:
                    await self._replicas.pop(address).close()
            await asyncio.sleep(_LOOKUP_SECONDS)


def _soonest(replicas: list[Replica], kind: str, items: int) -> Replica:
    """The replica expected to finish first. One with no recent timing is tried with one call at a time."""
    timings = {replica: replica.seconds_per_item(kind) for replica in replicas}
    fastest = min(filter(None, timings.values()), default=1.0)

    def order(replica: Replica) -> tuple[bool, float, bool]:
        seconds, queued = timings[replica], replica.items_in_flight
        on_trial = seconds is None and queued > 0
        return on_trial, (queued + items) * (seconds or fastest), seconds is not None

    return min(replicas, key=order)


async def _addresses(target: str) -> list[str]:
    host, _, port = target.rpartition(":")
    with suppress(ValueError):
        ipaddress.ip_address(host.strip("[]"))
        return [target]
    try:
        found = await asyncio.to_thread(socket.getaddrinfo, host, port, type=socket.SOCK_STREAM)
    except socket.gaierror:
        return []
    return [join_address(str(ip), int(port)) for *_, (ip, *_) in found]
