"""Carries a request through the stages.

Between split and rank its items travel in small pieces, so that stages overlap, all replicas share
the work, and only a few decoded images exist at a time.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from twinlens.model.spec import TOWERS, Tower
from twinlens.pipeline.cloakroom import Cloakroom
from twinlens.pipeline.items import fail, pending
from twinlens.runtime.pool import CallLost, Pool
from twinlens.system import metrics
from twinlens.system.budget import Budget
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.messages import Doc, Request
from twinlens.wire.requests import add_docs, docs_of

# Smaller pieces spend more on their hops than they gain in overlap.
_SMALLEST_PIECE = {"image": 4, "text": 32}
_LONGEST_CACHED_TEXT = 500
_WIDEST_SPREAD = 16
_ATTEMPTS = 4
_PIECE_ATTEMPTS = 2

_Send = Callable[[Tower, list[Doc]], Awaitable[None]]


class Pipeline:
    def __init__(self, pools: Sequence[Pool], text_cache: int) -> None:
        self.pools = pools
        names = [pool.name for pool in pools]
        split, rank = names.index("split"), names.index("rank")
        self._head, self._middle, self._tail = pools[:split], pools[split + 1 : rank], pools[rank + 1 :]
        self._split, self._rank = pools[split], pools[rank]
        self.encoders = pools[names.index("encode")]
        self._lanes = {tower: Budget() for tower in TOWERS}
        self._quarantine = asyncio.Lock()
        # A user's stage in the middle must see every item, and may treat a text differently each time.
        self._text_cache = text_cache if len(self._middle) == 2 else 0
        self._finished_texts: OrderedDict[str, bytes] = OrderedDict()

    def depth(self, tower: Tower) -> int:
        """How many items in flight keep every device busy.

        That is a round running, a round waiting, and pieces on the way. A slow replica is worth a piece only
        when a fast one's queue would take as long, so an uneven pool needs more of those.
        """
        pieces = 1 + round(min(self.encoders.spread(tower), _WIDEST_SPREAD))
        one_round = sum(batch * calls for batch, calls in self._capacities(tower))
        return 2 * one_round + pieces * self._piece_size(tower)

    async def run(self, request: Request, encode_route: Any) -> Request:
        request, cloakroom = await self._through(self._head, request), Cloakroom()
        cloakroom.take_images(docs_of(request))
        request = await self._through([self._split], request)
        encode_route.start_time.GetCurrentTime()
        await self._encode(request, cloakroom)
        encode_route.end_time.GetCurrentTime()
        request = await self._through([self._rank], request)
        cloakroom.return_images(docs_of(request))
        return await self._through(self._tail, request)

    def _capacities(self, tower: Tower) -> list[tuple[int, int]]:
        reports = [replica.status for replica in self.encoders.ready if replica.status]
        return [(report["batch"].get(tower, 0), report["concurrency"]) for report in reports]

    def _piece_size(self, tower: Tower) -> int:
        return max([_SMALLEST_PIECE[tower], *(batch for batch, _ in self._capacities(tower))])

    async def _through(
        self, pools: Sequence[Pool], request: Request, kind: str = "request", attempts: int = _ATTEMPTS
    ) -> Request:
        """Between stages the request stays bytes: nothing here reads it, and its pixels are costly to copy."""
        if not pools:
            return request
        data, items = request.SerializeToString(), max(1, len(docs_of(request)))
        for pool in pools:
            data = await pool.call(data, kind, items, attempts)
        return Request.FromString(data)

    async def _encode(self, request: Request, cloakroom: Cloakroom) -> None:
        send = partial(self._send, request, cloakroom)
        items = [item for item in pending(request) if not self._recall(item)]
        by_tower = {tower: [item for item in items if item.modality == tower] for tower in TOWERS}
        await _all_or_none(self._scatter(send, tower, own) for tower, own in by_tower.items() if own)

    async def _scatter(self, send: _Send, tower: Tower, items: list[Doc]) -> None:
        size, one_at_a_time = self._piece_size(tower), asyncio.Lock()
        lane = self._lanes[tower]

        async def carry(piece: list[Doc]) -> None:
            # A request waits in the lane with only one piece, so that small requests get past large ones.
            with _queued(tower, len(piece)):
                async with one_at_a_time:
                    await lane.take(share := len(piece) / self.depth(tower))
            try:
                await self._encode_piece(send, tower, piece)
            finally:
                lane.give_back(share)

        await _all_or_none(carry(items[start : start + size]) for start in range(0, len(items), size))

    async def _encode_piece(self, send: _Send, tower: Tower, items: list[Doc]) -> None:
        try:
            await send(tower, items)
        except CallLost:
            # An item may be what kills the replicas. Sent one at a time, it takes no others with it.
            for item in items:
                async with self._quarantine:
                    try:
                        await send(tower, [item])
                    except CallLost as error:
                        fail(item, ServiceError(Code.INTERNAL, error.message))

    async def _send(self, request: Request, cloakroom: Cloakroom, tower: Tower, items: list[Doc]) -> None:
        piece = Request(header=request.header, parameters=request.parameters)
        add_docs(docs_of(piece), items)
        cloakroom.return_images(docs_of(piece))
        finished = docs_of(await self._through(self._middle, piece, tower, _PIECE_ATTEMPTS))
        if [each.id for each in finished] != [each.id for each in items]:
            raise ServiceError(
                Code.INTERNAL, "an executor between split and rank added, dropped or moved items"
            )
        for item, result in zip(items, finished, strict=True):
            self._remember(item.text, result)
            item.CopyFrom(result)

    def _remember(self, text: str, result: Doc) -> None:
        if self._text_cache and 0 < len(text) <= _LONGEST_CACHED_TEXT and result.HasField("embedding"):
            self._finished_texts[text] = result.SerializeToString()
            if len(self._finished_texts) > self._text_cache:
                self._finished_texts.popitem(last=False)

    def _recall(self, item: Doc) -> bool:
        if (finished := self._finished_texts.get(item.text)) is None:
            return False
        self._finished_texts.move_to_end(item.text)
        item.ParseFromString(finished)
        return True


@contextmanager
def _queued(tower: Tower, items: int) -> Iterator[None]:
    metrics.QUEUE_DEPTH.labels(tower).inc(items)
    try:
        with metrics.QUEUE_WAIT.labels(tower).time():
            yield
    finally:
        metrics.QUEUE_DEPTH.labels(tower).dec(items)


async def _all_or_none(jobs: Iterable[Coroutine[Any, Any, None]]) -> None:
    """Run jobs together. The first failure cancels the rest and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            for job in jobs:
                group.create_task(job)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
