"""Lets a preprocess replica send its pixels straight to the encode replica that the gateway has chosen.

Whenever that fails, the pixels go back to the gateway, which takes them to encode and deals with its faults.
"""

import asyncio
import time

from twinlens.runtime.replica import Metadata, Replica
from twinlens.system import metrics
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.messages import Request

_UNUSED_SECONDS = 60


class Forwarder:
    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        # By address, with when each was last named.
        self._replicas: dict[str, tuple[Replica, float]] = {}

    async def forward(self, request: Request) -> bytes:
        """The reply to the gateway. The first request that names a replica only starts the connection to it."""
        address, request.header.target_executor = request.header.target_executor, ""
        known = self._replicas.get(address)
        replica = known[0] if known else Replica("encode", address, self._metadata, lambda: None)
        self._replicas[address] = replica, time.monotonic()
        message = request.SerializeToString()
        if replica.status is not None:
            try:
                message = await replica.call(message)
            except ServiceError as error:
                if error.code is not Code.UNAVAILABLE:
                    raise
                replica.set_down(error.message)
            else:
                metrics.FORWARDED.inc()
        return message

    async def drop_unused(self) -> None:
        """Pods come and go."""
        before = time.monotonic() - _UNUSED_SECONDS
        unused = [
            at for at, (each, named) in self._replicas.items() if named < before and each.status is None
        ]
        await asyncio.gather(*(self._replicas.pop(address)[0].close() for address in unused))
