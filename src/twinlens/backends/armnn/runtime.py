"""The one Arm NN runtime that a process's networks share."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_void_p
from dataclasses import dataclass
from pathlib import Path

from twinlens.backends.armnn import shim
from twinlens.wire.errors import Code, ServiceError


@dataclass(frozen=True)
class Tuning:
    """Level 0 reads `file`. Levels 1 to 3 search ever harder, and write it when the runtime closes."""

    level: int = 0
    file: Path | None = None


class SharedRuntime:
    """Opened by its first user and closed by its last. Two runtimes would fight over one OpenCL context."""

    def __init__(self) -> None:
        # Also held to load and unload networks.
        self.lock = threading.RLock()
        self._handle = c_void_p()
        self._tuning = Tuning()
        self._users = 0

    @contextmanager
    def use(self, tuning: Tuning) -> Iterator[c_void_p]:
        """Only the first user's tuning applies, so a later user may read a file but not ask for a search."""
        with self.lock:
            if not self._users:
                file = os.fsencode(tuning.file or "")
                failure = shim.library().twinlens_open_runtime(tuning.level, file, self._handle)
                shim.require(failure, Code.SETUP, "Arm NN did not start")
                self._tuning = tuning
            elif tuning.level and tuning != self._tuning:
                raise ServiceError(
                    Code.SETUP, "Arm NN cannot tune while other networks are loaded: close them"
                )
            self._users += 1
        try:
            yield self._handle
        finally:
            with self.lock:
                self._users -= 1
                if not self._users:
                    failure = shim.library().twinlens_close_runtime(self._handle)
                    shim.require(failure, Code.INTERNAL, "Arm NN did not stop")

    def has_device(self, device: str) -> bool:
        found = c_bool()
        # Under the lock, so that no network joins a runtime that was opened without its tuning file.
        with self.lock, self.use(Tuning()) as handle:
            failure = shim.library().twinlens_has_device(handle, device.encode(), found)
            shim.require(failure, Code.SETUP, "Arm NN did not list its devices")
        return found.value


RUNTIME = SharedRuntime()
