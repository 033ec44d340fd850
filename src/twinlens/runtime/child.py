"""The life of a supervised process, seen from inside: start, send heartbeats, stop when told."""

import asyncio
import ctypes
import itertools
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from enum import Enum, auto
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NoReturn, Protocol, TypeVar

import uvloop

from twinlens.system import metrics
from twinlens.system.allocator import release_free_memory
from twinlens.wire.errors import Code, ServiceError

_HEARTBEAT_SECONDS = 1.0
_TRIM_SECONDS = 5.0
_PR_SET_PDEATHSIG = 1

_Result = TypeVar("_Result")


class Message(Enum):
    READY = auto()
    ALIVE = auto()
    FAILED = auto()
    SIGNALLED = auto()
    # From `Helpers`.
    START = auto()
    STOP = auto()


class Server(Protocol):
    async def start(self) -> None: ...

    def report(self) -> dict[str, Any] | None:
        """Facts for the start-up report, or None until it is ready."""

    def fault(self) -> str | None: ...

    async def stop(self) -> None: ...


class Helpers:
    """Processes that the supervisor runs for this one, which may not fork. They end when this one does."""

    supervisor: Connection

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._news: dict[int, asyncio.Future[tuple[Any, str | None]]] = {}

    async def run(self, name: str, job: Callable[[], _Result]) -> _Result:
        async with self.keep(name, partial(send_result, job), restarts=False) as report:
            return report["result"]

    @asynccontextmanager
    async def keep(
        self, name: str, main: Callable[[Connection], None], *, restarts: bool = True
    ) -> AsyncIterator[dict[str, Any]]:
        """Gives the process's report once it is ready. It has ended when the block is left."""
        number = next(self._numbers)
        report, failure = await self._ask(number, Message.START, name, main, restarts)
        if report is None:
            raise ServiceError(Code.SETUP, failure or f"{name} ended early")
        try:
            yield report
        finally:
            await self._ask(number, Message.STOP)

    def hear(self, number: int, report: Any, failure: str | None) -> None:
        if (news := self._news.pop(number, None)) and not news.done():
            news.set_result((report, failure))

    async def _ask(self, number: int, message: Message, *details: Any) -> tuple[Any, str | None]:
        self._news[number] = asyncio.Future()
        self.supervisor.send((message, (number, *details)))
        return await self._news[number]


helpers = Helpers()


def send_result(job: Callable[[], Any], supervisor: Connection) -> None:
    supervisor.send((Message.READY, {"result": job()}))


def run_child(main: Callable[[Connection], None], supervisor: Connection) -> NoReturn:
    _die_with_parent()
    signal.set_wakeup_fd(-1)
    # Ctrl-C reaches the whole process group, and the order of stopping is the supervisor's to choose.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    status = 0
    try:
        main(supervisor)
    except Exception as error:
        status = 1
        supervisor.send((Message.FAILED, _one_line(error)))
    sys.stdout.flush()
    sys.stderr.flush()
    # A thread stuck in a device would hold up an ordinary exit for ever.
    os._exit(status)


def serve(make_server: Callable[[], Server], supervisor: Connection) -> None:
    # The loop waits this long for the interpreter each time that a thread has it.
    sys.setswitchinterval(0.0005)
    loop = uvloop.new_event_loop()
    asyncio.set_event_loop(loop)
    loop.run_until_complete(_serve(make_server, supervisor))


async def _serve(make_server: Callable[[], Server], supervisor: Connection) -> None:
    metrics.watch_this_process()
    helpers.supervisor = supervisor
    server = make_server()
    loop, told_to_stop = asyncio.get_running_loop(), asyncio.Event()

    def listen() -> None:
        if news := supervisor.recv():
            helpers.hear(*news)
        else:
            told_to_stop.set()

    loop.add_reader(supervisor.fileno(), listen)
    # Passed on, so that a SIGTERM to the whole group still drains the gateway before the stages.
    loop.add_signal_handler(signal.SIGTERM, supervisor.send, (Message.SIGNALLED, None))
    await server.start()

    ready, trim_at = False, 0.0
    while not told_to_stop.is_set():
        if fault := server.fault():
            raise ServiceError(Code.UNAVAILABLE, fault)
        if not ready and (report := server.report()) is not None:
            ready = True
            supervisor.send((Message.READY, report))
        supervisor.send((Message.ALIVE, None))
        if loop.time() > trim_at:
            trim_at = loop.time() + _TRIM_SECONDS
            release_free_memory()
        with suppress(TimeoutError):
            await asyncio.wait_for(told_to_stop.wait(), _HEARTBEAT_SECONDS if ready else 0.02)
    await server.stop()


def _die_with_parent() -> None:
    # Only the kernel can end a frozen process. The thread serves other systems, and a parent that is already gone.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def wait_for_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait_for_parent, name="orphan-guard", daemon=True).start()


def _one_line(error: BaseException) -> str:
    while error.__cause__ and not isinstance(error, ServiceError):
        error = error.__cause__
    text = str(error) if isinstance(error, ServiceError) else f"{type(error).__name__}: {error}"
    return " ".join(text.split())
