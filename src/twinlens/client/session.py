"""`encode`, `stream`, `rank`, `classify`, `call` and `info` over any transport, for threads and for asyncio."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Generator, Iterable, Iterator
from concurrent.futures import wait
from contextlib import aclosing, suppress
from typing import Any, Self

from ..wire.errors import ServiceError
from ..wire.messages import Doc
from ..wire.requests import ModelInfo
from .batches import BaseSession, Batches
from .calls import Call
from .items import Item, Items
from .labels import TEMPLATES, THRESHOLD, TOP, Labelled, Labelling, Labels
from .results import Embedding, Match, Reply, Vector, as_embedding, as_scored, to_matches, to_vectors


class Session(BaseSession):
    """Threads may share it."""

    def encode(self, items: Items, *, show_progress: bool = False) -> Vector:
        """Unit vectors as an [n, dimensions] array, or one vector for one item.

        Bad items raise `ItemErrors`, which also carries the vectors of the good ones.
        """
        batches = Batches(self, items, show_progress)
        return to_vectors(list(map(as_embedding, _run(batches))), batches)

    def stream(self, items: Items, *, show_progress: bool = False) -> Generator[Embedding, None, None]:
        """Each item's vector or error, in order, in flat memory however many items there are."""
        for doc in _run(Batches(self, items, show_progress)):
            yield as_embedding(doc)

    def rank(
        self, query: Item, candidates: Items, *, top_k: int | None = None, show_progress: bool = False
    ) -> list[Match]:
        """The candidates, which are all images or all texts, best first.

        Bad ones raise `ItemErrors`, which also carries the ranking of the rest.
        """
        batches = Batches(self, candidates, show_progress, query)
        return to_matches(list(map(as_scored, _run(batches))), batches, top_k)

    def classify(
        self,
        images: Items,
        labels: Iterable[str],
        *,
        templates: Iterable[str] = TEMPLATES,
        top_k: int | None = TOP,
        threshold: float = THRESHOLD,
        show_progress: bool = False,
    ) -> list[Labelled]:
        """The best labels of each image. None fits where the best one's sigmoid is below `threshold`.

        Bad images raise `ItemErrors`, which also carries the labels of the rest.
        """
        choice = Labels(labels, templates, top_k, threshold)
        choice.average(self.encode(choice.prompts), self.info())
        for doc in _run(batches := Labelling(self, images, show_progress, choice)):
            batches.take(as_embedding(doc))
        return batches.outcomes()

    def call(self, endpoint: str, documents: Items = (), /, **parameters: Any) -> Reply:
        """One request to a Flow's own endpoint. A document is an item, or a mapping with id, tags or vector.

        Bad documents raise `ItemErrors`, which also carries the reply to the rest.
        """
        call = Call(self, endpoint, documents, parameters)
        try:
            return call.read(call.answer.result())
        finally:
            call.answer.cancel()

    def info(self) -> ModelInfo:
        """The model's name, fingerprint and dimensions."""
        list(_run(batches := Batches(self, [], False)))
        return batches.info

    def close(self) -> None:
        self.transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncSession(BaseSession):
    """`Session` for asyncio. It also takes asynchronous iterables."""

    async def encode(self, items: Items, *, show_progress: bool = False) -> Vector:
        batches = Batches(self, items, show_progress)
        return to_vectors([as_embedding(doc) async for doc in _run_async(batches)], batches)

    async def stream(self, items: Items, *, show_progress: bool = False) -> AsyncGenerator[Embedding, None]:
        async with aclosing(_run_async(Batches(self, items, show_progress))) as docs:
            async for doc in docs:
                yield as_embedding(doc)

    async def rank(
        self, query: Item, candidates: Items, *, top_k: int | None = None, show_progress: bool = False
    ) -> list[Match]:
        batches = await asyncio.to_thread(Batches, self, candidates, show_progress, query)
        return to_matches([as_scored(doc) async for doc in _run_async(batches)], batches, top_k)

    async def classify(
        self,
        images: Items,
        labels: Iterable[str],
        *,
        templates: Iterable[str] = TEMPLATES,
        top_k: int | None = TOP,
        threshold: float = THRESHOLD,
        show_progress: bool = False,
    ) -> list[Labelled]:
        choice = Labels(labels, templates, top_k, threshold)
        choice.average(await self.encode(choice.prompts), await self.info())
        async for doc in _run_async(batches := Labelling(self, images, show_progress, choice)):
            batches.take(as_embedding(doc))
        return batches.outcomes()

    async def call(self, endpoint: str, documents: Items = (), /, **parameters: Any) -> Reply:
        call = await asyncio.to_thread(Call, self, endpoint, documents, parameters)
        return call.read(await asyncio.wrap_future(call.answer))

    async def info(self) -> ModelInfo:
        await anext(_run_async(batches := Batches(self, [], False)), None)
        return batches.info

    async def close(self) -> None:
        self.transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _run(batches: Batches) -> Iterator[Doc]:
    def arrivals() -> Iterator[Doc]:
        while reply := batches.due():
            wait([reply])
            yield from batches.receive()

    with batches:
        for item in batches.items:
            batches.add(item)
            yield from arrivals()
        batches.finish()
        yield from arrivals()


async def _run_async(batches: Batches) -> AsyncGenerator[Doc, None]:
    async def arrivals() -> list[Doc]:
        docs = []
        while reply := batches.due():
            # `receive` raises the error, or records it on an item.
            with suppress(ServiceError):
                await asyncio.wrap_future(reply)
            docs += batches.receive()
        return docs

    with batches:
        items = batches.items
        async for item in items if isinstance(items, AsyncIterable) else _as_async(items):
            if isinstance(item, str | bytes):
                batches.add(item)
            else:
                # Reading a file or packing a picture would hold up the event loop.
                await asyncio.to_thread(batches.add, item)
            for doc in await arrivals():
                yield doc
        batches.finish()
        for doc in await arrivals():
            yield doc


async def _as_async(items: Iterable[Item]) -> AsyncIterator[Item]:
    for item in items:
        yield item
