"""Decodes pictures in processes of their own, so that a file which crashes or hangs a decoder costs only itself."""

import asyncio
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from twinlens.inputs.limits import HeavyImage
from twinlens.inputs.shared_images import SharedImage
from twinlens.inputs.spec import ImageSpec, Preview
from twinlens.system import metrics
from twinlens.system.fair_queue import Caller, FairQueue
from twinlens.wire.errors import Code, ServiceError

# A shared image's pixels are left in their place there, and an empty array is given.
Source = bytes | NDArray[Any] | Preview | SharedImage
Pixels = NDArray[np.uint8]

# A picture near the limits takes a small board minutes.
_HEAVY_TIMEOUT_FACTOR = 10


class _Settings(NamedTuple):
    spec: ImageSpec
    max_pixels: int
    timeout: float
    light_only: bool


class Decoders:
    """Pictures that take much memory go one at a time through a further process, and hold up no others."""

    def __init__(self, spec: ImageSpec, max_pixels: int, count: int, timeout: float) -> None:
        self._light = _Group(_Settings(spec, max_pixels, timeout, True), count)
        self._heavy = _Group(_Settings(spec, max_pixels, timeout * _HEAVY_TIMEOUT_FACTOR, False), 1)
        self._light.start_one()

    async def decode(self, source: Source, caller: Caller) -> Pixels:
        with metrics.QUEUE_DEPTH.labels("image").track_inprogress():
            with suppress(HeavyImage):
                return await asyncio.wrap_future(self._light.submit(source, caller))
            return await asyncio.wrap_future(self._heavy.submit(source, caller))

    def close(self) -> None:
        self._light.close()
        self._heavy.close()


class _Group:
    """Up to `count` processes, started as they are needed. A thread waits on each one that is at work."""

    def __init__(self, settings: _Settings, count: int) -> None:
        self._settings = settings
        self._threads = ThreadPoolExecutor(count, "decoder")
        self._waiting: FairQueue[tuple[Source, Future[Pixels], float]] = FairQueue()
        self._idle: list[_Process] = []
        self._lock = threading.Lock()

    def start_one(self) -> None:
        self._idle.append(_Process(self._settings))

    def submit(self, source: Source, caller: Caller) -> Future[Pixels]:
        result: Future[Pixels] = Future()
        with self._lock:
            self._waiting.push(caller, (source, result, time.monotonic()))
        self._threads.submit(self._decode_next)
        return result

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        while self._idle:
            self._idle.pop().end()

    def _decode_next(self) -> None:
        with self._lock:
            source, result, arrived = self._waiting.pop()
        if result.set_running_or_notify_cancel():
            metrics.QUEUE_WAIT.labels("image").observe(time.monotonic() - arrived)
            try:
                result.set_result(self._decode(source))
            except Exception as error:
                # A traceback would keep the file in memory until the collector runs.
                result.set_exception(error.with_traceback(None))

    def _decode(self, source: Source) -> Pixels:
        # The first process may have been killed from outside, so a new one has the last word.
        for is_retry in (False, True):
            with self._lock:
                idle = self._idle.pop() if self._idle and not is_retry else None
            process = idle or _Process(self._settings)
            try:
                outcome = process.exchange(source)
            except TimeoutError:
                process.end()
                message = f"the image was not decoded in {self._settings.timeout:g} s"
                raise ServiceError(Code.INVALID, message) from None
            except (OSError, EOFError, pickle.UnpicklingError):
                process.end()
                continue
            self._idle.append(process)
            if isinstance(outcome, Exception):
                raise outcome
            return outcome
        raise ServiceError(Code.INVALID, "the image crashed its decoder twice: it is probably damaged")


class _Process:
    def __init__(self, settings: _Settings) -> None:
        ours, theirs = socket.socketpair()
        variables = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        with ours, theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "twinlens.inputs.decoder_main"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | variables,
                # Ctrl-C is for the owner, whose end closes the socket and so ends this process.
                start_new_session=True,
            )
            ours.settimeout(settings.timeout)
            self._file = ours.makefile("rwb")
        pickle.dump(tuple(settings), self._file)

    def exchange(self, source: Source) -> Pixels | Exception:
        pickle.dump(source, self._file, protocol=5)
        self._file.flush()
        return pickle.load(self._file)

    def end(self) -> None:
        self._process.kill()
        self._process.wait()
        with suppress(OSError):
            self._file.close()
