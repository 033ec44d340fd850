"""Gathers items from all requests into batches, with no timer: a free device takes what has gathered."""

import asyncio
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from twinlens.model.spec import Tower
from twinlens.system import metrics
from twinlens.system.cpus import tower_threads
from twinlens.system.fair_queue import Caller, FairQueue

Vector = NDArray[np.float32]


class Encode(Protocol):
    def __call__(self, tower: Tower, batch: NDArray[Any], /, *, alone: bool) -> Vector: ...


@dataclass(eq=False)
class _Item:
    encode: Encode
    array: NDArray[Any]
    result: asyncio.Future[Vector]
    arrived: float = field(default_factory=time.monotonic)
    # Set once a batch that held it has failed.
    suspect: bool = False


class Batcher:
    """Each tower has its own queue and its own slots, so a text never waits for an image. Callers take turns."""

    def __init__(self, batch_sizes: Mapping[Tower, int], concurrency: int) -> None:
        self._batch_sizes = batch_sizes
        self._concurrency = concurrency
        self._waiting: dict[Tower, FairQueue[_Item]] = {tower: FairQueue() for tower in batch_sizes}
        self._running: dict[Tower, dict[asyncio.Future[Vector], float]] = {tower: {} for tower in batch_sizes}
        # An image that has the device to itself is not bulk work, and keeps the usual priority.
        self._threads = {name: tower_threads(name, concurrency) for name in (*batch_sizes, "alone")}

    def submit(
        self, encode: Encode, tower: Tower, caller: Caller, array: NDArray[Any]
    ) -> asyncio.Future[Vector]:
        """Cancelling the result drops the item, unless it is already on the device."""
        loop = asyncio.get_running_loop()
        item = _Item(encode, array, loop.create_future())
        self._waiting[tower].push(caller, item)
        # Deferred by one turn of the loop, so that the rest of this request joins the batch.
        if len(self._waiting[tower]) == 1:
            loop.call_soon(self._dispatch, tower)
        return item.result

    @property
    def longest_run(self) -> float:
        """Seconds that the oldest unfinished batch has been on the device."""
        now = time.monotonic()
        return now - min((start for runs in self._running.values() for start in runs.values()), default=now)

    def close(self) -> None:
        for threads in self._threads.values():
            threads.shutdown(cancel_futures=True)

    def _dispatch(self, tower: Tower) -> None:
        waiting = self._waiting[tower]
        while waiting and (free := self._concurrency - len(self._running[tower])):
            largest = self._batch_sizes[tower]
            # Images give way to texts, so only other texts keep a text from having the whole device.
            rivals = [tower] if tower == "text" else self._running
            idle = not any(self._running[rival] for rival in rivals)
            alone = idle and sum(len(self._waiting[rival]) for rival in rivals) == len(waiting) <= largest
            size = largest if alone else min(largest, math.ceil(len(waiting) / free))
            if batch := _take(waiting, size):
                self._start(tower, batch, alone)
        metrics.QUEUE_DEPTH.labels(tower).set(len(waiting))

    def _start(self, tower: Tower, batch: list[_Item], alone: bool) -> None:
        now = time.monotonic()
        metrics.BATCH_SIZE.labels(tower).observe(len(batch))
        metrics.QUEUE_WAIT.labels(tower).observe(now - batch[0].arrived)
        run = asyncio.get_running_loop().run_in_executor(
            self._threads["alone" if alone and tower == "image" else tower],
            lambda: batch[0].encode(tower, np.stack([item.array for item in batch]), alone=alone),
        )
        self._running[tower][run] = now
        run.add_done_callback(partial(self._finish, tower, batch))

    def _finish(self, tower: Tower, batch: list[_Item], run: asyncio.Future[Vector]) -> None:
        del self._running[tower][run]
        error = run.exception()
        for index, item in enumerate(batch):
            if item.result.done():
                continue
            if error is None:
                item.result.set_result(run.result()[index])
            elif len(batch) == 1:
                item.result.set_exception(error)
            else:
                # Each goes again by itself, so that one bad item does not fail its neighbours.
                item.suspect = True
                self._waiting[tower].push((), item)
        self._dispatch(tower)


def _take(waiting: FairQueue[_Item], size: int) -> list[_Item]:
    batch: list[_Item] = []
    while waiting and len(batch) < size:
        item = waiting.pop()
        if not item.result.done():
            batch.append(item)
            if item.suspect:
                break
    return batch
