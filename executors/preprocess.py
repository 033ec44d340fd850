"""Turns images into uint8 pixels and texts into token ids."""

import asyncio
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinlens.executors.base import Stage
from twinlens.inputs.uris import decode_data_uri, is_data_uri
from twinlens.pipeline.items import drop_content, fail, pending
from twinlens.system import metrics
from twinlens.system.cpus import tower_threads
from twinlens.system.logs import as_service_error
from twinlens.wire.arrays import read_array, write_array
from twinlens.wire.messages import Doc, Request
from twinlens.wire.requests import set_tags


class Preprocess(Stage):
    def __init__(self, **kwargs: Any) -> None:
        # Imported here so that the other stages' processes do not carry decoders and tokenizers.
        from twinlens.inputs.fetch import ImageFetcher
        from twinlens.inputs.images import ImagePreprocessor
        from twinlens.inputs.texts import TextPreprocessor

        super().__init__(**kwargs)
        settings, spec = self.settings, self.model.spec
        self._images = ImagePreprocessor(spec.image, settings.max_pixels)
        if "text" in settings.towers:
            self._texts = TextPreprocessor(spec.text, self.model.tokenizer_path)
        self._fetcher = ImageFetcher(settings.allow_hosts, settings.max_request_bytes, settings.fetch_timeout)
        self._decoders = tower_threads("image", self.threads)

    async def process(self, request: Request) -> None:
        await asyncio.gather(*map(self._prepare, pending(request)))

    async def _prepare(self, item: Doc) -> None:
        try:
            tensor = self._tokens(item) if item.modality == "text" else await self._pixels(item)
        except Exception as error:
            fail(item, as_service_error(error, "preprocess"))
        else:
            drop_content(item)
            write_array(item.tensor, tensor)
            metrics.ITEMS.labels(item.modality).inc()

    def _tokens(self, item: Doc) -> NDArray[np.int32]:
        """Done on the event loop: it takes less time than a hand-over to a thread."""
        tokens = self._texts.tokenize(item.text)
        set_tags(item, tokens=tokens.count, truncated=tokens.truncated)
        return tokens.ids

    async def _pixels(self, item: Doc) -> NDArray[np.uint8]:
        if item.HasField("tensor"):
            return await self._in_thread(self._images.from_array, read_array(item.tensor))
        data = await self._load(item.uri) if item.uri else item.blob
        return await self._in_thread(self._images.from_bytes, data)

    async def _load(self, uri: str) -> bytes:
        return decode_data_uri(uri) if is_data_uri(uri) else await self._fetcher.fetch(uri)

    async def _in_thread(self, decode: Any, source: Any) -> NDArray[np.uint8]:
        arrived = time.monotonic()

        def run() -> NDArray[np.uint8]:
            metrics.QUEUE_WAIT.labels("image").observe(time.monotonic() - arrived)
            return decode(source)

        with metrics.QUEUE_DEPTH.labels("image").track_inprogress():
            return await asyncio.get_running_loop().run_in_executor(self._decoders, run)

    async def aclose(self) -> None:
        await self._fetcher.close()
        self._decoders.shutdown(cancel_futures=True)
