"""A bound on work in flight, handed out in order of arrival."""

import asyncio
from collections import deque


class Budget:
    """Work takes a share of 1. Work too large for the whole budget runs when nothing else does."""

    def __init__(self) -> None:
        self.used = 0.0
        self._holders = 0
        self._waiters: deque[tuple[float, asyncio.Future[None]]] = deque()

    def try_take(self, share: float) -> bool:
        """Take the share if it is free now, even ahead of those who wait."""
        if self._holders and self.used + share > 1 + 1e-9:
            return False
        self.used += share
        self._holders += 1
        return True

    async def take(self, share: float) -> None:
        if not self._waiters and self.try_take(share):
            return
        turn = asyncio.get_running_loop().create_future()
        self._waiters.append((share, turn))
        try:
            await turn
        except asyncio.CancelledError:
            if turn.cancelled():
                self._wake()
            else:
                self.give_back(share)
            raise

    def give_back(self, share: float) -> None:
        self._holders -= 1
        self.used = self.used - share if self._holders else 0.0
        self._wake()

    def _wake(self) -> None:
        while self._waiters:
            share, turn = self._waiters[0]
            if not turn.cancelled():
                if not self.try_take(share):
                    return
                turn.set_result(None)
            self._waiters.popleft()
