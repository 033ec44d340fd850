"""The gRPC clients."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable, Iterator
from concurrent.futures import wait
from contextlib import aclosing, suppress
from typing import Any, Self

from twinlens.client.base import BaseClient, as_embedding, as_scored
from twinlens.client.items import Item, is_one_item, to_doc
from twinlens.client.results import Embedding, Match, Vector
from twinlens.wire.errors import ServiceError
from twinlens.wire.messages import Doc
from twinlens.wire.requests import ModelInfo


class Client(BaseClient):
    """Keeps its connection. Threads may share it."""

    def encode(self, items: Item | Iterable[Item], *, show_progress: bool = False) -> Vector:
        """Unit vectors as an [n, dimensions] array, or one vector for one item.

        Bad items raise `ItemErrors`, which also carries the vectors of the good ones.
        """
        one = is_one_item(items)
        return self._vectors(list(self.stream(items, show_progress=show_progress)), one)

    def stream(self, items: Item | Iterable[Item], *, show_progress: bool = False) -> Iterator[Embedding]:
        """Each item's vector or error, in order, in flat memory however many items there are."""
        for doc in self._docs(items, None, show_progress):
            yield as_embedding(doc)

    def rank(
        self,
        query: Item,
        candidates: Iterable[Item],
        *,
        top_k: int | None = None,
        show_progress: bool = False,
    ) -> list[Match]:
        """The candidates, best first. Bad ones raise `ItemErrors`, which also carries the ranking of the rest."""
        scored = [as_scored(doc) for doc in self._docs(candidates, to_doc(query), show_progress)]
        return self._matches(scored, _as_many(candidates), top_k)

    def info(self) -> ModelInfo:
        """The served model's name, fingerprint and dimensions."""
        self.encode([])
        return self._latest_info

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _docs(self, items: Item | Iterable[Item], query: Doc | None, show_progress: bool) -> Iterator[Doc]:
        many = _as_many(items)
        with self._exchange(many, query, show_progress) as exchange:

            def arrivals() -> Iterator[Doc]:
                while reply := exchange.due():
                    wait([reply])
                    yield from exchange.receive()

            for item in many:
                exchange.add(item)
                yield from arrivals()
            exchange.finish()
            yield from arrivals()


class AsyncClient(BaseClient):
    """`Client` for asyncio. It also takes asynchronous iterables."""

    async def encode(
        self, items: Item | Iterable[Item] | AsyncIterable[Item], *, show_progress: bool = False
    ) -> Vector:
        embeddings = [each async for each in self.stream(items, show_progress=show_progress)]
        return self._vectors(embeddings, is_one_item(items))

    async def stream(
        self, items: Item | Iterable[Item] | AsyncIterable[Item], *, show_progress: bool = False
    ) -> AsyncGenerator[Embedding, None]:
        async with aclosing(self._docs(items, None, show_progress)) as docs:
            async for doc in docs:
                yield as_embedding(doc)

    async def rank(
        self,
        query: Item,
        candidates: Iterable[Item] | AsyncIterable[Item],
        *,
        top_k: int | None = None,
        show_progress: bool = False,
    ) -> list[Match]:
        scored = [as_scored(doc) async for doc in self._docs(candidates, to_doc(query), show_progress)]
        return self._matches(scored, _as_many(candidates), top_k)

    async def info(self) -> ModelInfo:
        await self.encode([])
        return self._latest_info

    async def close(self) -> None:
        self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _docs(self, items: Any, query: Doc | None, show_progress: bool) -> AsyncGenerator[Doc, None]:
        many = _as_many(items)
        with self._exchange(many, query, show_progress) as exchange:

            async def arrivals() -> list[Doc]:
                docs = []
                while reply := exchange.due():
                    # `receive` raises the error, or pins it on an item.
                    with suppress(ServiceError):
                        await asyncio.wrap_future(reply)
                    docs += exchange.receive()
                return docs

            async for item in many if isinstance(many, AsyncIterable) else _as_async(many):
                if isinstance(item, str | bytes):
                    exchange.add(item)
                else:
                    # Reading a file or packing a picture would hold up the event loop.
                    await asyncio.to_thread(exchange.add, item)
                for doc in await arrivals():
                    yield doc
            exchange.finish()
            for doc in await arrivals():
                yield doc


def _as_many(items: Any) -> Any:
    return [items] if is_one_item(items) else items


async def _as_async(items: Iterable[Item]) -> AsyncIterator[Item]:
    for item in items:
        yield item
