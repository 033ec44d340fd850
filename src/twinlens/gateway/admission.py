"""Bounds all that callers make the gateway hold, from a body's first bytes to a reply's last.

A body holds room among the uploads while it is in memory. A request holds room among the work until its reply has
been sent. Small calls get past large ones, callers take turns, and one that is slow to send or to read keeps its
room only while nobody else wants it.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

from twinlens.gateway.connections import Connections, Peer
from twinlens.model.spec import TOWERS, Tower
from twinlens.pipeline.settings import Limits
from twinlens.system import metrics
from twinlens.system.budget import Budget, Hold
from twinlens.system.logs import log
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.shared_memory import Span

# A request with no more images than this may pass those that wait.
_FEW_IMAGES = 2
# The requests that wait are in memory too: up to this many times the limits on work in flight.
_MOST_WAITING = 16
# While others want its room, a transfer must start within the first of these and be on course to end within both.
_GRACE_SECONDS, _TRANSFER_SECONDS = 5.0, 55.0
_CHECK_SECONDS = 0.25


@dataclass(frozen=True)
class Load:
    """What a request brings."""

    items: int
    images: int
    size: int
    # One reference into each segment of shared memory that holds some of its files.
    shared: tuple[Span, ...] = ()

    @property
    def kind(self) -> Tower:
        return "image" if self.images else "text"


@dataclass(eq=False)
class Transfer:
    """A time in which room is held only because the caller has not finished sending or reading."""

    peer: Peer
    is_upload: bool
    # From 0 to 1.
    done: float = 0.0
    started: float = field(default_factory=time.monotonic)

    @property
    def is_slow(self) -> bool:
        return time.monotonic() > self.started + _GRACE_SECONDS + _TRANSFER_SECONDS * self.done


class Admission:
    def __init__(self, limits: Limits, connections: Connections) -> None:
        self._limits, self._connections = limits, connections
        self._uploads = Budget.with_reserve()
        # Apart, so that a search phrase is never refused because someone is indexing photos.
        self._work = {kind: Budget.with_reserve() for kind in TOWERS}
        self._waiting = dict.fromkeys(TOWERS, 0.0)
        self._single_call_waits = dict.fromkeys(TOWERS, False)
        self._transfers: set[Transfer] = set()
        for kind, budget in self._work.items():
            metrics.ADMITTED.labels(kind).set_function(partial(getattr, budget, "used"))

    def share(self, load: Load) -> float:
        """Of the limits on work in flight."""
        return max(
            load.items / self._limits.max_items_in_flight, load.size / self._limits.max_bytes_in_flight
        )

    async def admit(self, load: Load, peer: Peer, held: ExitStack, *, waits: bool) -> None:
        """Keep room for a request until `held` closes. A stream `waits` for it, and a single call is refused."""
        kind, share = load.kind, self.share(load)
        budget = self._work[kind]
        held.enter_context(self._connections.busy(peer))
        hold = budget.try_take(budget.capped(share), peer if load.images <= _FEW_IMAGES else None)
        if hold is None:
            # Streams always have a request waiting, so single calls keep one place in the queue between them.
            may_wait = waits or (budget.has_waiters and not self._single_call_waits[kind])
            if not may_wait or self._waiting[kind] > _MOST_WAITING:
                raise _full()
            self._waiting[kind] += share
            self._single_call_waits[kind] |= not waits
            try:
                hold = await budget.take(budget.capped(share), (waits, *peer))
            finally:
                self._waiting[kind] -= share
                self._single_call_waits[kind] &= waits
        held.enter_context(hold)

    async def room_for_upload(self, size: int, peer: Peer, *, waits: bool) -> Hold:
        """A body that waits for this stays unread in the network. As much may be on its way in as is admitted."""
        share = self._uploads.capped(size / (2 * self._limits.max_bytes_in_flight))
        if waits:
            with self._connections.busy(peer):
                return await self._uploads.take(share, peer, peer)
        if hold := self._uploads.try_take(share):
            return hold
        raise _full()

    @contextmanager
    def transfer(self, peer: Peer, *, is_upload: bool = False, done: float = 0.0) -> Iterator[Transfer]:
        self._transfers.add(transfer := Transfer(peer, is_upload, done))
        try:
            yield transfer
        finally:
            self._transfers.discard(transfer)

    async def drop_slow_callers(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            work_is_wanted = any(budget.is_wanted for budget in self._work.values())
            wanted = {True: self._uploads.is_wanted, False: work_is_wanted}
            if slow := {each for each in self._transfers if wanted[each.is_upload] and each.is_slow}:
                self._transfers -= slow
                self._connections.close({each.peer for each in slow})
                log.warning("closed the connections of %d slow calls, whose room others wanted", len(slow))


def _full() -> ServiceError:
    return ServiceError(Code.OVERLOADED, "the server is full: try again shortly")
