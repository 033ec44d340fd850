"""One context for each NPU core, all on one copy of the weights."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from queue import SimpleQueue
from typing import TypeVar

from twinlens.backends.rknn.driver import Context
from twinlens.wire.errors import Code, ServiceError

Result = TypeVar("Result")


class Pool:
    """Jobs start in the order that they arrive, each on whichever core is free first."""

    def __init__(self, path: Path, cores: int, *, pin: bool = False) -> None:
        self._idle: SimpleQueue[Context] = SimpleQueue()
        # The stack unwinds in the order that the library needs: work, then duplicates, then the original.
        with ExitStack() as resources:
            original = resources.enter_context(closing(Context.load(path)))
            original.check_version()
            duplicates = [resources.enter_context(closing(original.duplicate())) for _ in range(cores - 1)]
            for core, context in enumerate([original, *duplicates]):
                if pin and cores > 1:
                    context.pin(core)
                self._idle.put(context)
            self._workers = resources.enter_context(ThreadPoolExecutor(cores, thread_name_prefix="rknn"))
            self._resources = resources.pop_all()

    def submit(self, job: Callable[[Context], Result]) -> Future[Result]:
        try:
            return self._workers.submit(self._run, job)
        except RuntimeError as error:
            raise ServiceError(Code.UNAVAILABLE, "The RKNN model is closed") from error

    def close(self) -> None:
        """Finish the jobs that have arrived, and unload."""
        self._resources.close()

    def _run(self, job: Callable[[Context], Result]) -> Result:
        context = self._idle.get()
        try:
            return job(context)
        finally:
            self._idle.put(context)
