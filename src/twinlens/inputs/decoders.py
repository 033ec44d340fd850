"""Decodes pictures in processes of their own, so that a file which crashes or hangs a decoder costs only itself."""

import asyncio
import logging
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from twinlens.inputs.limits import HeavyImage
from twinlens.inputs.spec import ImageSpec, Preview, SharedImage
from twinlens.system import metrics
from twinlens.system.fair_queue import Caller, FairQueue
from twinlens.wire.errors import Code, ServiceError

log = logging.getLogger(__name__)

# A shared image's pixels are left in their place there, and the result is None.
Source = bytes | NDArray[Any] | Preview | SharedImage
Pixels = NDArray[np.uint8]
_Outcome = Pixels | Exception

# A picture near the limits takes a small board minutes.
_HEAVY_TIMEOUT_FACTOR = 10
# A file of this size is likely to be a large photo.
_LARGE_FILE = 300_000
_CARD_STARTS = 3
# Small files of one caller go to a decoder this many at a time, since waking it costs a tenth of decoding one.
_MOST_AT_ONCE = 8


class _Settings(NamedTuple):
    spec: ImageSpec
    max_pixels: int
    timeout: float
    light_only: bool
    card: str = ""


class _Job(NamedTuple):
    source: Source
    caller: Caller
    result: asyncio.Future[Pixels]
    arrived: float
    # Whether it may go to a decoder together with others.
    can_join: bool


class Decoders:
    """Pictures that take much memory go one at a time through a further process, and hold up no others."""

    def __init__(self, spec: ImageSpec, max_pixels: int, count: int, timeout: float, card: str = "") -> None:
        """With `card`, a device of torch's, one more process shares the work, and decodes large JPEGs there."""
        self._heavy = _Group(_Settings(spec, max_pixels, timeout * _HEAVY_TIMEOUT_FACTOR, False), 1)
        self._light = _Group(_Settings(spec, max_pixels, timeout, True, card), count, self._heavy)

    def submit(self, source: Source, caller: Caller) -> asyncio.Future[Pixels]:
        """Cancelling the result drops the picture, unless it is being decoded."""
        result = asyncio.get_running_loop().create_future()
        self._light.add(_Job(source, caller, result, time.monotonic(), 0 < _file_size(source) < _LARGE_FILE))
        return result

    async def decode(self, source: Source, caller: Caller) -> Pixels:
        return await self.submit(source, caller)

    def close(self) -> None:
        self._light.close()
        self._heavy.close()


class _Group:
    """Up to `count` processes, started as they are needed. A thread feeds each one until nothing waits."""

    def __init__(self, settings: _Settings, count: int, heavy: "_Group | None" = None) -> None:
        self._settings, self._count, self._free, self._heavy = settings, count, count, heavy
        self._threads = ThreadPoolExecutor(count + 1, "decoder")
        self._card = _Card(settings) if settings.card and settings.spec.resize != "immich" else None
        self._waiting: FairQueue[_Job] = FairQueue()
        self._idle = [_Process(settings)] if heavy else []
        self._lock = threading.Lock()
        self._depth, self._waits = metrics.QUEUE_DEPTH.labels("image"), metrics.QUEUE_WAIT.labels("image")

    def add(self, job: _Job) -> None:
        self._depth.inc()
        with self._lock:
            self._waiting.push(job.caller, job)
            if (card := self._card) and card.is_free and _file_size(job.source) >= _LARGE_FILE:
                card.is_free, is_ready = False, card.is_ready
                self._threads.submit(self._feed, card)
                if is_ready:
                    return
            if self._free:
                self._free -= 1
                self._threads.submit(self._feed)

    def close(self) -> None:
        self._threads.shutdown()
        while self._idle:
            self._idle.pop().end()
        if self._card:
            self._card.end()

    def _feed(self, card: "_Card | None" = None) -> None:
        # The card holds no picture while it starts. If it does not, it is never free again.
        while not card or card.start():
            with self._lock:
                if not self._waiting:
                    if card:
                        card.is_free = True
                    else:
                        self._free += 1
                    return
                most = 1 if card else min(_MOST_AT_ONCE, len(self._waiting) // self._count)
                jobs = self._waiting.pop_several(most, lambda job: job.can_join)
            self._depth.dec(len(jobs))
            if not (jobs := [job for job in jobs if not job.result.done()]):
                continue
            self._waits.observe(time.monotonic() - jobs[0].arrived)
            sources, settled = [job.source for job in jobs], defaultdict(list)
            outcomes = card.decode(sources, self._decode) if card else self._decode(sources)
            for job in jobs[len(outcomes) :]:
                self.add(job._replace(can_join=False))
            for job, outcome in zip(jobs, outcomes, strict=False):
                if self._heavy and isinstance(outcome, HeavyImage):
                    self._heavy.add(job._replace(can_join=False))
                else:
                    settled[job.result.get_loop()].append((job.result, outcome))
            for loop, results in settled.items():
                with suppress(RuntimeError):  # it has closed
                    loop.call_soon_threadsafe(_settle, results)

    def _decode(self, sources: list[Source], *, is_retry: bool = False) -> list[_Outcome]:
        """Of several, it may give only the first outcomes, or none if one of them has stopped the decoder."""
        with self._lock:
            idle = self._idle.pop() if self._idle and not is_retry else None
        try:
            process = idle or _Process(self._settings)
        except OSError as error:
            return [ServiceError(Code.UNAVAILABLE, f"cannot start a decoder: {error.strerror}")]
        try:
            outcomes = process.exchange(sources)
        except Exception as error:
            process.end()
            if len(sources) > 1:
                return []
            if isinstance(error, TimeoutError):
                return [
                    ServiceError(Code.INVALID, f"the image was not decoded in {self._settings.timeout:g} s")
                ]
            if is_retry:
                return [
                    ServiceError(Code.INVALID, "the image crashed its decoder twice: it is probably damaged")
                ]
            # The process may have been killed from outside, so a new one has the last word.
            return self._decode(sources, is_retry=True)
        self._idle.append(process)
        return outcomes


class _Card:
    """The process that decodes on a card. Whatever becomes of it, its picture goes the usual way."""

    def __init__(self, settings: _Settings) -> None:
        self._settings, self._starts_left = settings, _CARD_STARTS
        self._process: _Process | None = None
        self.is_free, self.is_ready = True, False

    def start(self) -> bool:
        if not self.is_ready and self._starts_left:
            self._starts_left -= 1
            try:
                self._process = _Process(self._settings)
                if isinstance(refusal := self._process.exchange([None])[0], Exception):
                    raise refusal
                self.is_ready = True
                log.info("Large JPEGs are also decoded on %s", self._settings.card)
            except Exception as error:
                self.end()
                log.warning("No JPEGs will be decoded on %s: %r", self._settings.card, error)
        return self.is_ready

    def decode(
        self, sources: list[Source], usual: Callable[[list[Source]], list[_Outcome]]
    ) -> list[_Outcome]:
        try:
            return cast(_Process, self._process).exchange(sources)
        except Exception as error:
            log.warning("The decoder on %s has failed: %r", self._settings.card, error)
            self.end()
            return usual(sources)

    def end(self) -> None:
        self.is_ready = False
        if self._process:
            self._process.end()


def _file_size(source: Source) -> int:
    if isinstance(source, SharedImage):
        return source.file.length
    return len(source) if isinstance(source, bytes) else 0


def _settle(outcomes: list[tuple[asyncio.Future[Pixels], _Outcome]]) -> None:
    for result, outcome in outcomes:
        if result.done():
            continue
        if isinstance(outcome, Exception):
            result.set_exception(outcome)
        else:
            result.set_result(outcome)


class _Process:
    def __init__(self, settings: _Settings) -> None:
        ours, theirs = socket.socketpair()
        variables = {
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, sys.path))),
            "OPENBLAS_NUM_THREADS": "1",
        }
        with ours, theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "twinlens.inputs.decoder_main"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | variables,
                # Ctrl-C is for the owner, whose end closes the socket and so ends this process.
                start_new_session=True,
            )
            # Bulk work, and starting for it, must not delay a search phrase or a hop.
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, self._process.pid, os.nice(0) + 10)
            ours.settimeout(settings.timeout)
            self._file = ours.makefile("rwb")
        pickle.dump(tuple(settings), self._file)

    def exchange(self, sources: Sequence[Source | None]) -> list[_Outcome]:
        """None asks it to take up the card of its settings."""
        pickle.dump(sources, self._file, protocol=5)
        self._file.flush()
        return pickle.load(self._file)

    def end(self) -> None:
        self._process.kill()
        self._process.wait()
        with suppress(OSError):
            self._file.close()
