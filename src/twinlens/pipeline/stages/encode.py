"""Runs the towers on one device, batching across requests."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinlens.inference.batcher import Batcher, Vector
from twinlens.inference.encoder import Encoder, describe_towers
from twinlens.inference.selection import Choice, choose
from twinlens.model import Model
from twinlens.model.spec import Tower
from twinlens.pipeline.items import caller_of, fail, pending, replace_content, shared_image
from twinlens.pipeline.settings import ModelSettings
from twinlens.pipeline.stages.base import Stage
from twinlens.system.idle import Unloadable
from twinlens.system.logs import as_service_error
from twinlens.wire.arrays import read_array, write_array
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.messages import Doc, Request

_Submit = Callable[[NDArray[Any]], Awaitable[Vector]]


def choose_for(model: Model, settings: ModelSettings) -> Choice:
    """A replica's settings name one back end."""
    threads, options = settings.usable_threads, settings.backend_options
    return choose(
        model,
        settings.backend[0],
        settings.precision,
        threads=threads,
        towers=settings.towers,
        options=options,
    )


class Encode(Stage):
    def __init__(self, model: Model, settings: ModelSettings, stall_timeout: float) -> None:
        self.spec, self._model, self._stall_timeout = model.spec, model, stall_timeout
        choice = choose_for(model, settings)
        threads, options = settings.usable_threads, settings.backend_options
        batch_sizes, descriptions, concurrencies = {}, {}, set()

        def load(tower: Tower) -> Encoder:
            encoder = Encoder.open(model, choice, threads=threads, options=options, towers=(tower,))
            # Noted now, since this tower may be unloaded again before the next is loaded.
            batch_sizes[tower], descriptions[tower] = encoder.batch_size(tower), encoder.description
            concurrencies.add(encoder.concurrency)
            return encoder

        self._towers = {
            tower: Unloadable(partial(load, tower), settings.idle_timeout, Encoder.close)
            for tower in settings.towers
        }
        concurrency = max(concurrencies)
        self._batcher = Batcher(batch_sizes, concurrency)
        self._device_fault: str | None = None
        self._status = {
            "device": describe_towers(descriptions),
            "passed_over": choice.passed_over,
            "batch": batch_sizes,
            "concurrency": concurrency,
        }

    @property
    def is_working(self) -> bool:
        return self._batcher.longest_run > 0 or any(tower.is_loading for tower in self._towers.values())

    @property
    def is_unloaded(self) -> bool:
        return not any(tower.is_loaded for tower in self._towers.values())

    async def process(self, request: Request) -> None:
        for tower, unloadable in self._towers.items():
            if items := [item for item in pending(request) if item.modality == tower]:
                try:
                    async with unloadable.use() as encoder:
                        submit = partial(self._batcher.submit, encoder.encode, tower, caller_of(request))
                        await asyncio.gather(*(self._embed(item, submit) for item in items))
                except ServiceError as error:  # it could not be loaded again
                    self._device_fault = error.message
        if self._device_fault and any(item.modality in self._towers for item in pending(request)):
            raise ServiceError(Code.UNAVAILABLE, self._device_fault)

    def fault(self) -> str | None:
        if self._batcher.longest_run > self._stall_timeout:
            return f"its device has not answered for {self._stall_timeout:g} s"
        return self._device_fault

    def status(self) -> dict[str, Any]:
        return self._status

    async def close(self) -> None:
        self._batcher.close()
        for tower in self._towers.values():
            tower.close()

    def fetch_pixels(self, request: Request) -> None:
        """Out of shared memory and into the items, for code that expects them there."""
        for item in filter(shared_image, pending(request)):
            write_array(item.tensor, self._input(item))
            item.parent_id = ""

    def _input(self, item: Doc) -> NDArray[Any]:
        if shared := shared_image(item):
            return np.frombuffer(shared.pixels.read(), np.uint8).reshape(self._model.spec.image.size, -1, 3)
        return read_array(item.tensor)

    async def _embed(self, item: Doc, submit: _Submit) -> None:
        try:
            vector = await submit(self._input(item))
        except Exception as raised:
            error = as_service_error(raised, "encode")
            # A probe tells an item that the model cannot take from a device that has gone wrong.
            try:
                await submit(self._model.reference(item.modality).inputs[0])
            except Exception:
                self._device_fault = error.message
            else:
                fail(item, ServiceError(Code.INTERNAL, error.message))
        else:
            replace_content(item, "embedding", vector)
