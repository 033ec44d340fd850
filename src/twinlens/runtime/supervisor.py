"""Starts the Flow's processes, restarts those that die or freeze, and stops them in order.

This process never uses gRPC and has no threads, so it can fork at any time, and its children share its imports.
"""

import multiprocessing
import signal
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, Self, TypeVar

from twinlens.runtime.child import Message, run_child, send_result
from twinlens.system.logs import log
from twinlens.wire.errors import Code, ServiceError

_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.1, 20.0
# Loading a large model is slow, and sends no heartbeats.
_LONGEST_RESTART_SECONDS = 600.0

_Result = TypeVar("_Result")


class Interrupted(Exception):
    """SIGTERM or SIGINT has arrived, or the program that started the server has gone."""


@dataclass(eq=False)
class Child:
    name: str
    main: Callable[[Connection], None]
    process: BaseProcess | None = None
    pipe: Connection | None = None
    report: dict[str, Any] | None = None
    failure: str | None = None
    kill_at: float | None = None
    restart_at: float = 0.0
    backoff: float = _FIRST_BACKOFF
    # For one of a child's `Helpers`: that child, and its number there.
    owner: tuple["Child", int] | None = None
    # A helper is restarted only between its first report and its owner's word to stop.
    restarts: bool = True
    has_started: bool = False


class Supervisor:
    def __init__(self, stall_timeout: float, drain_timeout: float, lifeline: int | None) -> None:
        """The server stops when the `lifeline` file descriptor closes."""
        self._stall_timeout = stall_timeout
        self._drain_timeout = drain_timeout
        self._children: list[Child] = []
        self._signals, self._signal_writer = socket.socketpair()
        self._lifelines = [] if lifeline is None else [lifeline]

    def __enter__(self) -> Self:
        self._signal_writer.setblocking(False)
        signal.set_wakeup_fd(self._signal_writer.fileno())
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: None)
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._children:
            if child.process:
                child.process.kill()
                child.process.join()

    def run_once(self, name: str, job: Callable[[], _Result]) -> _Result:
        """Run a job in a process of its own, whose memory and devices are released when it ends."""
        child = Child(name, partial(send_result, job))
        self._spawn(child)
        while child.process:
            self._poll()
        self._children.remove(child)
        if child.failure or not child.report:
            raise ServiceError(Code.SETUP, child.failure or f"{name} ended early")
        return child.report["result"]

    def start(self, children: list[Child]) -> None:
        """Return when all are ready. A failure now is a mistake in the set-up, and is not retried."""
        for child in children:
            self._spawn(child)
        while not all(child.report for child in children):
            self._poll()
            for child in children:
                if child.process is None:
                    raise ServiceError(Code.SETUP, f"{child.name} did not start: {child.failure}")

    def keep_alive(self) -> None:
        """Runs until interrupted."""
        while True:
            for child in self._poll(on_sigterm=self._ask_to_stop):
                # Only failures to start are spaced out. If crashes were, one caller's files could keep it down.
                if child.report:
                    child.backoff = _FIRST_BACKOFF
                cause = child.failure or "it was asked to"
                log.warning("%s stopped (%s); restarting it in %g s", child.name, cause, child.backoff)
                child.restart_at = time.monotonic() + child.backoff
                child.backoff = min(2 * child.backoff, _LONGEST_BACKOFF)
            for child in self._children:
                if child.process is None and time.monotonic() >= child.restart_at:
                    self._spawn(child)
                    child.kill_at = time.monotonic() + _LONGEST_RESTART_SECONDS

    def stop(self, children: Iterable[Child]) -> None:
        running = [child for child in children if child.process]
        for child in running:
            self._ask_to_stop(child)
        while any(child.process for child in running):
            self._poll()

    def _spawn(self, child: Child) -> None:
        context = multiprocessing.get_context("fork")
        child.pipe, its_end = context.Pipe()
        child.process = context.Process(target=run_child, args=(child.main, its_end), name=child.name)
        child.process.start()
        its_end.close()
        child.report = child.failure = child.kill_at = None
        if child not in self._children:
            self._children.append(child)

    def _ask_to_stop(self, child: Child) -> None:
        if child.process and child.pipe and child.report:
            child.kill_at = time.monotonic() + self._drain_timeout + 2
            try:
                child.pipe.send(None)
            except OSError:
                child.process.kill()
        elif child.process:
            child.process.kill()

    def _poll(self, on_sigterm: Callable[[Child], None] = lambda _: None) -> list[Child]:
        """Take in one tick's messages, and return the children that have ended."""
        pipes = [child.pipe for child in self._children if child.pipe]
        exits = [child.process.sentinel for child in self._children if child.process]
        before = time.monotonic()
        tick = 1.0 if len(exits) == len(self._children) else _FIRST_BACKOFF
        readable = wait([self._signals, *self._lifelines, *pipes, *exits], tick)
        # Looked at afresh: a signal that came with the children's word of theirs is written only after the wait.
        if wait([self._signals], 0):
            self._signals.recv(64)
            raise Interrupted
        if any(lifeline in readable for lifeline in self._lifelines):
            self._lifelines.clear()
            raise Interrupted
        # Time that this process itself spent suspended is not the children's silence.
        suspended = max(0.0, time.monotonic() - before - 2 * tick)
        ended = []
        for child in list(self._children):
            if child.process and child.pipe:
                exited = child.process.exitcode is not None
                if exited or child.pipe in readable:
                    self._read_messages(child, child.pipe, on_sigterm)
                if exited:
                    self._reap(child, child.process, child.pipe)
                    ended.append(child)
                elif child.kill_at is not None:
                    child.kill_at += suspended
                    if time.monotonic() > child.kill_at:
                        child.failure = "it stopped answering"
                        child.process.kill()
        self._drop_finished_helpers(ended)
        return [child for child in ended if child in self._children]

    def _drop_finished_helpers(self, ended: list[Child]) -> None:
        for child in list(self._children):
            if not child.owner:
                continue
            if child.owner[0] in ended and child.process and child.pipe:
                child.process.kill()
                child.process.join()
                self._reap(child, child.process, child.pipe)
            is_wanted = child.restarts and child.has_started and child.owner[0] not in ended
            if not child.process and not is_wanted:
                self._children.remove(child)
                self._tell(*child.owner, None, child.failure)

    def _stop_helper(self, owner: Child, number: int) -> None:
        if helper := next((each for each in self._children if each.owner == (owner, number)), None):
            helper.restarts = False
            self._ask_to_stop(helper)
        else:
            self._tell(owner, number, None, None)

    @staticmethod
    def _tell(owner: Child, number: int, report: dict[str, Any] | None, failure: str | None) -> None:
        if owner.pipe:
            with suppress(OSError):
                owner.pipe.send((number, report, failure))

    def _read_messages(self, child: Child, pipe: Connection, on_sigterm: Callable[[Child], None]) -> None:
        while pipe.poll():
            try:
                message, detail = pipe.recv()
            except (EOFError, OSError):
                return
            match message:
                case Message.READY:
                    if child.owner and not child.has_started:
                        self._tell(*child.owner, detail, None)
                    child.report, child.has_started = detail, True
                case Message.ALIVE:
                    child.kill_at = time.monotonic() + self._stall_timeout
                case Message.FAILED:
                    child.failure = detail
                case Message.SIGNALLED:
                    on_sigterm(child)
                case Message.START:
                    number, name, main, restarts = detail
                    self._spawn(Child(name, main, owner=(child, number), restarts=restarts))
                case Message.STOP:
                    self._stop_helper(child, *detail)

    @staticmethod
    def _reap(child: Child, process: BaseProcess, pipe: Connection) -> None:
        if process.exitcode and not child.failure:
            code = process.exitcode
            child.failure = f"ended by {signal.Signals(-code).name}" if code < 0 else f"exit status {code}"
        process.close()
        pipe.close()
        child.process = child.pipe = None
