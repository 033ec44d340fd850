"""Something costly to hold, which is closed while it is idle and opened again by its next user."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Generic, TypeVar

from twinlens.system.allocator import release_free_memory

_Value = TypeVar("_Value")


class Unloadable(Generic[_Value]):
    def __init__(
        self,
        load: Callable[[], _Value],
        idle_timeout: float | None,
        unload: Callable[[_Value], None] | None = None,
    ) -> None:
        """It is loaded at once, so that a mistake shows at the start. With no timeout it stays."""
        self._load, self._unload = load, unload
        self.value: _Value | None = load()
        self.is_loading = False
        self._users, self._last_used = 0, time.monotonic()
        # The first is never held for long, so the event loop may take it.
        self._counting, self._changing = threading.Lock(), threading.Lock()
        self._closed = threading.Event()
        if idle_timeout:
            threading.Thread(target=self._unload_when_idle, args=[idle_timeout], daemon=True).start()

    @property
    def is_loaded(self) -> bool:
        return self.value is not None or self._changing.locked()

    @asynccontextmanager
    async def use(self) -> AsyncIterator[_Value]:
        with self._counting:
            self._users += 1
        try:
            yield await asyncio.to_thread(self._loaded) if self.value is None else self.value
        finally:
            with self._counting:
                self._users, self._last_used = self._users - 1, time.monotonic()

    def close(self) -> None:
        self._closed.set()
        self._drop(lambda: True)

    def _loaded(self) -> _Value:
        with self._changing:
            if self.value is None:
                self.is_loading = True
                try:
                    self.value = self._load()
                finally:
                    self.is_loading = False
            return self.value

    def _unload_when_idle(self, timeout: float) -> None:
        while not self._closed.wait(min(timeout / 4, 1.0)):
            if self._drop(lambda: not self._users and time.monotonic() - self._last_used > timeout):
                release_free_memory()

    def _drop(self, is_due: Callable[[], bool]) -> bool:
        with self._changing:
            with self._counting:
                if (value := self.value) is None or not is_due():
                    return False
                self.value = None
            if self._unload:
                self._unload(value)
        return True
