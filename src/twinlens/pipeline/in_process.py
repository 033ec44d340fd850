"""`twinlens.load`: the Flow's own stages and pipeline, in the caller's process."""

import asyncio
import os
import threading
import weakref
from concurrent.futures import Future
from typing import Any

from twinlens.client.session import Session
from twinlens.pipeline.flow_file import ROLES, Role
from twinlens.pipeline.link import Message
from twinlens.pipeline.pipeline import Pipeline
from twinlens.pipeline.settings import (
    DEFAULT_MODEL,
    STAGE_FIELDS,
    Limits,
    ModelSettings,
    from_variables,
    listed_models,
    refuse_unknown_keys,
)
from twinlens.pipeline.stages import Stage, build_stage
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.messages import Request

_ONLY_A_SERVERS = ("index", "max_items", "max_matches", "max_nesting", "max_items_in_flight")


def load(model: str | os.PathLike[str] | None = None, **settings: Any) -> Session:
    """A model in this process, with the client's methods, such as `encode` and `rank`. Threads may share it.

    `settings` are those of the server that concern the model or its inputs, such as `backend`, `precision` and
    `towers`. Closing it, or dropping it, gives its memory back.
    """
    refuse_unknown_keys(settings, [name for name in STAGE_FIELDS if name not in _ONLY_A_SERVERS], "setting")
    values = from_variables() | settings
    # A server's variable may list several, of which the first is the default.
    values["model"] = (
        listed_models(values.get("model", DEFAULT_MODEL))[0] if model is None else os.fspath(model)
    )
    return Session(_Transport(ModelSettings.among(values), Limits.among(values)))


class _DirectLink:
    losses = 0

    def __init__(self, role: Role, stage: Stage) -> None:
        self.role: Role | None = role
        self.stage, self.statuses = stage, [stage.status()]
        self.endpoints: set[str] = set()

    def spread(self, kind: str) -> float:
        return 1.0

    def serves(self, endpoint: str) -> bool:
        return True

    async def call(self, message: Message, kind: str, items: int, attempts: int) -> Message:
        await self.stage.process(message)
        return message


class _Transport:
    """Runs requests on an event loop of its own, since the caller may have none, or be inside one."""

    def __init__(self, settings: ModelSettings, limits: Limits) -> None:
        if len(settings.backend) > 1:
            raise ServiceError(
                Code.SETUP, "one process takes one back end: for several, use `twinlens serve`"
            )
        model = settings.load_model()
        links = [_DirectLink(role, build_stage(role, settings, limits, model)) for role in ROLES]
        self._pipeline = Pipeline(links, model.spec, settings, shares_memory=True)
        self.capacity = max(map(self._pipeline.capacity, settings.towers))
        self.shares_memory = self._pipeline.takes_references
        self._loop, self._pid = asyncio.new_event_loop(), os.getpid()
        stages = [link.stage for link in links]
        self._thread = threading.Thread(target=_run, args=[self._loop, stages], name="twinlens", daemon=True)
        self._thread.start()
        self._stop = weakref.finalize(self, self._loop.call_soon_threadsafe, self._loop.stop)
        self._stop.atexit = False
        self._lock = threading.Lock()

    def submit(self, request: Request, has_images: bool) -> Future[Request]:
        if os.getpid() != self._pid:
            raise ServiceError(
                Code.SETUP, "a loaded model does not survive a fork: call `load` in each process"
            )
        with self._lock:
            if not self._stop.alive:
                raise ServiceError(Code.UNAVAILABLE, "the model is closed")
            return asyncio.run_coroutine_threadsafe(self._answer(request, threading.get_ident()), self._loop)

    def close(self) -> None:
        with self._lock:
            self._stop()
        self._thread.join()

    async def _answer(self, request: Request, thread: int) -> Request:
        try:
            return await self._pipeline.run(request, (thread,))
        except asyncio.CancelledError:
            raise ServiceError(Code.UNAVAILABLE, "the model is closed") from None


def _run(loop: asyncio.AbstractEventLoop, stages: list[Stage]) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.get_loop().run_forever()
        for task in (unfinished := asyncio.all_tasks(loop)):
            task.cancel()
        if unfinished:
            runner.run(asyncio.wait(unfinished))
        for stage in stages:
            runner.run(stage.close())
