"""Turns images into uint8 pixels and texts into token ids."""

import asyncio
import base64
from contextlib import ExitStack
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from twinlens.backends.machine import decoding_card
from twinlens.inputs.decoders import Decoders, Source
from twinlens.inputs.spec import Preview, SharedImage
from twinlens.model import Model
from twinlens.pipeline.items import (
    caller_of,
    fail,
    is_pending,
    language_of,
    pending,
    replace_content,
    shared_image,
)
from twinlens.pipeline.settings import Limits, ModelSettings
from twinlens.pipeline.stages.base import Stage
from twinlens.system.budget import Budget
from twinlens.system.fair_queue import Caller
from twinlens.system.idle import Unloadable
from twinlens.system.logs import as_service_error
from twinlens.wire.arrays import read_array
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.messages import Doc, Request
from twinlens.wire.requests import PREVIEW, parameter, set_tags
from twinlens.wire.uris import decode_data_uri, is_data_uri

if TYPE_CHECKING:
    from twinlens.inputs.fetch import ImageFetcher

_IN_SHARED_MEMORY = np.empty(0, np.uint8)


class Preprocess(Stage):
    def __init__(self, model: Model, settings: ModelSettings, limits: Limits) -> None:
        self.spec, self._limits, self._language = model.spec, limits, settings.language
        self._fetched = Budget.with_reserve()
        self._decoder_count, self._image_calls = settings.usable_threads, 0
        self._towers: dict[str, Unloadable[Any]] = {}
        if limits.allow_hosts:
            self._fetcher  # noqa: B018  (a mistake in the hosts must show at the start)
        if "image" in settings.towers:
            how = settings.usable_threads, limits.stall_timeout, decoding_card(settings.backend[0])
            start = partial(Decoders, model.spec.image, limits.max_pixels, *how)
            self._towers["image"] = Unloadable(start, settings.idle_timeout, Decoders.close)
        if "text" in settings.towers:
            from twinlens.inputs.texts import TextPreprocessor

            load = partial(TextPreprocessor, model.spec.text, model.tokenizer_path)
            self._towers["text"] = Unloadable(load, settings.idle_timeout)

    @property
    def is_working(self) -> bool:
        return bool(self._image_calls) or any(tower.is_loading for tower in self._towers.values())

    def status(self) -> dict[str, Any]:
        return {"decoders": self._decoder_count}

    async def process(self, request: Request) -> None:
        items = list(pending(request))
        for item in items:
            if item.modality not in self._towers:
                only = next(iter(self._towers))
                fail(
                    item,
                    ServiceError(Code.INVALID, f"this server encodes only {only}s, and this is no {only}"),
                )
        if texts := [item for item in pending(request) if item.modality == "text"]:
            await self._tokenize(texts, language_of(request, self._language))
        if images := [item for item in items if item.modality == "image" and is_pending(item)]:
            self._image_calls += 1
            try:
                async with self._towers["image"].use() as decoders:
                    how = decoders, caller_of(request), int(parameter(request, PREVIEW) or 0)
                    await asyncio.gather(*(self._decode(item, *how) for item in images))
            finally:
                self._image_calls -= 1

    async def close(self) -> None:
        if "_fetcher" in vars(self):
            await self._fetcher.close()
        for tower in self._towers.values():
            tower.close()

    async def _tokenize(self, items: list[Doc], language: str | None) -> None:
        """Done on the event loop: it takes less time than a hand-over to a thread."""
        async with self._towers["text"].use() as texts:
            for item in items:
                try:
                    tokens = texts.tokenize(item.text, language)
                except Exception as error:
                    fail(item, as_service_error(error, "preprocess"))
                else:
                    set_tags(item, tokens=tokens.count, truncated=tokens.truncated)
                    replace_content(item, "tensor", tokens.ids)

    async def _decode(self, item: Doc, decoders: Decoders, caller: Caller, preview_side: int) -> None:
        try:
            with ExitStack() as held:
                source = await self._source(item, caller, held)
                pixels = await decoders.submit(source, caller)
            if preview_side:
                file = source.file.read() if isinstance(source, SharedImage) else item.blob
                jpeg = await decoders.decode(Preview(file, preview_side), caller)
                set_tags(item, preview=base64.b64encode(jpeg.data).decode())
        except Exception as error:
            fail(item, as_service_error(error, "preprocess"))
        else:
            replace_content(item, "tensor", _IN_SHARED_MEMORY if isinstance(source, SharedImage) else pixels)

    async def _source(self, item: Doc, caller: Caller, held: ExitStack) -> Source:
        if item.HasField("tensor"):
            return read_array(item.tensor)
        if not item.uri:
            return shared_image(item) or item.blob
        if is_data_uri(item.uri):
            return decode_data_uri(item.uri)

        async def make_room(size: int) -> None:
            share = self._fetched.capped(size / self._limits.max_bytes_in_flight)
            held.enter_context(await self._fetched.take(share, caller, passer=caller))

        return await self._fetcher.fetch(item.uri, make_room)

    @cached_property
    def _fetcher(self) -> "ImageFetcher":
        # Most servers never fetch, and need not carry an HTTP client.
        from twinlens.inputs.fetch import ImageFetcher

        return ImageFetcher(
            self._limits.allow_hosts, self._limits.max_request_bytes, self._limits.fetch_timeout
        )
