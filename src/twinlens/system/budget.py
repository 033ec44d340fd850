"""A bound on work or memory in use, shared fairly among those who wait for it."""

import asyncio
import time
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Self

from twinlens.system.fair_queue import Caller, FairQueue

_ROUNDING = 1e-9
# One who was refused will probably be back within this time.
_RETRY_SECONDS = 2.0


@dataclass(eq=False)
class Hold:
    """Part of a budget, until it is released. Releasing it twice is harmless."""

    budget: "Budget"
    amount: float
    # Whose use of the reserve this is, if it is one.
    passer: Hashable = None

    def release(self, *_: object) -> None:
        self.budget._release(self)

    def __enter__(self) -> Self:
        return self

    __exit__ = release


class Budget:
    """Nobody passes those who wait, except through the reserve. What exceeds the capacity runs alone.

    The reserve lets small work past large. It admits one hold for each `passer`, of at most half of what it has
    left, so that there is always room for something smaller.
    """

    def __init__(self, capacity: float = 1.0, reserve: float = 0.0) -> None:
        self.capacity = capacity
        self._reserve = reserve
        self._holds: set[Hold] = set()
        self._held = 0.0
        self._passing: dict[Hashable, Hold] = {}
        self._waiters: FairQueue[tuple[float, asyncio.Future[Hold]]] = FairQueue()
        self._refused_at = -_RETRY_SECONDS

    @classmethod
    def with_reserve(cls) -> Self:
        """Of 1 in all, for amounts that `capped` gives."""
        return cls(0.8, 0.2)

    def capped(self, amount: float) -> float:
        """So that two of any size can run at once."""
        return min(amount, self.capacity / 2)

    @property
    def used(self) -> float:
        return self._held + sum(hold.amount for hold in self._passing.values())

    @property
    def has_waiters(self) -> bool:
        return bool(self._waiters)

    @property
    def is_wanted(self) -> bool:
        """Whether anyone is going without."""
        return self.has_waiters or time.monotonic() - self._refused_at < _RETRY_SECONDS

    def try_take(self, amount: float, passer: Hashable = None) -> Hold | None:
        if not self._waiters and self._fits(amount):
            return self._grant(amount)
        left = self._reserve - (self.used - self._held)
        if passer is not None and passer not in self._passing and amount <= left / 2 + _ROUNDING:
            self._passing[passer] = Hold(self, amount, passer)
            return self._passing[passer]
        self._refused_at = time.monotonic()
        return None

    async def take(self, amount: float, caller: Caller = (), passer: Hashable = None) -> Hold:
        if hold := self.try_take(amount, passer):
            return hold
        turn: asyncio.Future[Hold] = asyncio.get_running_loop().create_future()
        self._waiters.push(caller, (amount, turn))
        try:
            return await turn
        except asyncio.CancelledError:
            if turn.cancelled():
                self._wake()
            else:
                turn.result().release()
            raise

    def _fits(self, amount: float) -> bool:
        return not self._holds or self._held + amount <= self.capacity + _ROUNDING

    def _grant(self, amount: float) -> Hold:
        self._holds.add(hold := Hold(self, amount))
        self._held += amount
        return hold

    def _release(self, hold: Hold) -> None:
        if self._passing.get(hold.passer) is hold:
            del self._passing[hold.passer]
        elif hold in self._holds:
            self._holds.remove(hold)
            self._held = self._held - hold.amount if self._holds else 0.0
            self._wake()

    def _wake(self) -> None:
        while self._waiters:
            amount, turn = self._waiters.peek()
            if not turn.cancelled():
                if not self._fits(amount):
                    return
                turn.set_result(self._grant(amount))
            self._waiters.pop()
