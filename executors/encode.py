"""Runs the towers on this replica's device, batching across requests."""

import asyncio
from typing import Any

import numpy as np

from twinlens.executors.base import Stage
from twinlens.inference.batcher import Batcher
from twinlens.inference.selection import Choice, choose
from twinlens.model import Model
from twinlens.model.spec import Tower
from twinlens.pipeline.items import drop_content, fail, pending
from twinlens.pipeline.settings import Settings
from twinlens.system import metrics
from twinlens.system.logs import as_service_error
from twinlens.wire.arrays import read_array, write_array
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.messages import Doc, Request


def choose_for(model: Model, settings: Settings) -> Choice:
    """A replica's settings name one back end."""
    return choose(
        model,
        settings.backend[0],
        settings.precision,
        threads=settings.usable_threads,
        towers=settings.towers,
        options=settings.backend_options,
    )


class Encode(Stage):
    def __init__(self, **kwargs: Any) -> None:
        from twinlens.inference.encoder import Encoder

        super().__init__(**kwargs)
        towers, options = self.settings.towers, self.settings.backend_options
        choice = choose_for(self.model, self.settings)
        self._encoder = Encoder.open(self.model, choice, threads=self.threads, towers=towers, options=options)
        self._batch_sizes = {tower: self._encoder.batch_size(tower) for tower in towers}
        self._batcher = Batcher(self._encoder.encode, self._batch_sizes, self._encoder.concurrency)
        self._device_fault: str | None = None

    async def process(self, request: Request) -> None:
        await asyncio.gather(*map(self._embed, pending(request)))
        if self._device_fault:
            raise ServiceError(Code.UNAVAILABLE, self._device_fault)

    async def _embed(self, item: Doc) -> None:
        try:
            vector = await self._batcher.submit(item.modality, read_array(item.tensor))
        except Exception as raised:
            error = as_service_error(raised, "encode")
            if await self._encodes_a_blank(item.modality):
                fail(item, ServiceError(Code.INTERNAL, error.message))
            else:
                self._device_fault = error.message
        else:
            drop_content(item)
            write_array(item.embedding, vector)
            metrics.ITEMS.labels(item.modality).inc()

    async def _encodes_a_blank(self, tower: Tower) -> bool:
        """Tells an item that the model cannot take from a device that has gone wrong."""
        spec = self.model.spec
        blank = (
            np.full((spec.image.size, spec.image.size, 3), 128, np.uint8)
            if tower == "image"
            else np.full(spec.text.context_length, spec.text.pad_id + 1, np.int32)
        )
        try:
            await self._batcher.submit(tower, blank)
        except Exception:
            return False
        return True

    def fault(self) -> str | None:
        if self._batcher.longest_run > self.settings.stall_timeout:
            return f"its device has not answered for {self.settings.stall_timeout:g} s"
        return self._device_fault

    def status(self) -> dict[str, Any]:
        encoder = self._encoder
        return {"device": encoder.description, "batch": self._batch_sizes, "concurrency": encoder.concurrency}

    def close(self) -> None:
        self._batcher.close()
        self._encoder.close()
