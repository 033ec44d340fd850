"""The deadline of the calls in one replica."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from twinlens.wire.errors import Code, ServiceError

_Result = TypeVar("_Result")


class Deadline:
    """Only the oldest call uses up its time, so that waiting behind others never counts against one."""

    def __init__(
        self, name: str, seconds: float, is_working: Callable[[], bool], *, can_cancel: bool
    ) -> None:
        """Time stands still while `is_working`. Without `can_cancel`, a started call runs on if its caller leaves."""
        self.fault: str | None = None
        self._name, self._seconds, self._is_working, self._can_cancel = name, seconds, is_working, can_cancel
        self._calls: dict[asyncio.Task[Any], asyncio.Timeout | None] = {}
        self._oldest: asyncio.Task[Any] | None = None
        self._spent = 0.0

    async def run(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        task = asyncio.create_task(work)
        task.add_done_callback(self._calls.pop)
        try:
            async with asyncio.timeout(None) as self._calls[task]:
                return await (task if self._can_cancel else asyncio.shield(task))
        except TimeoutError:
            if not self.fault:
                raise
            raise ServiceError(Code.TIMEOUT, f"{self._name} gave no answer in {self._seconds:g} s") from None
        finally:
            if task in self._calls:
                self._calls[task] = None
                if task is not next(iter(self._calls)):
                    task.cancel()

    def tick(self, seconds: float) -> None:
        """Count the time since the last tick. An overdue call fails, and leaves `fault` set."""
        oldest = next(iter(self._calls), None)
        if oldest is not self._oldest:
            self._oldest, self._spent = oldest, 0.0
        elif oldest and not self.fault and not self._is_working():
            self._spent += seconds
            if self._spent >= self._seconds:
                self.fault = f"a call has had no answer for {self._seconds:g} s"
                if timer := self._calls[oldest]:
                    timer.reschedule(0)
