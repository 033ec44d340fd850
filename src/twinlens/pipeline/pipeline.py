"""Carries one model's requests through its stages.

Between split and rank the items travel in small pieces, so that stages overlap, all replicas share
the work, and only a few decoded images exist at a time.
"""

import asyncio
import itertools
import time
from collections import OrderedDict, defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from twinlens.model.spec import ModelSpec, Tower
from twinlens.pipeline.failed_documents import FailedDocuments
from twinlens.pipeline.items import fail, is_pending, language_of, name_caller, name_model, pending
from twinlens.pipeline.kept_images import KeptImages
from twinlens.pipeline.link import CallLost, Link, Message, as_request
from twinlens.pipeline.settings import ModelSettings
from twinlens.system import metrics
from twinlens.system.budget import Budget
from twinlens.system.fair_queue import Caller
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.messages import ENCODE, RANK, Doc, Request
from twinlens.wire.requests import Capacity, ModelInfo, add_docs, docs_of, write_model_info
from twinlens.wire.shared_memory import Segments, Span, can_share
from twinlens.wire.uris import is_data_uri

# Smaller pieces spend more on their hops than they gain in overlap.
_SMALLEST_PIECE = {"image": 4, "text": 32}
# Items beyond a full window, for requests that are smaller than a piece.
_RESERVE = 8
_LONGEST_CACHED_TEXT = 500
_WIDEST_SPREAD = 16
_ATTEMPTS, _PIECE_ATTEMPTS = 4, 2
_MILLISECOND = 1_000_000

_Send = Callable[[list[Doc]], Awaitable[None]]


class Pipeline:
    def __init__(
        self, links: Sequence[Link], spec: ModelSpec, settings: ModelSettings, *, shares_memory: bool = False
    ) -> None:
        """`links` are in the Flow's order. With `shares_memory`, images reach the stages by reference."""
        self._spec, self.shares_memory = spec, shares_memory and can_share()
        scoring = spec.logit_scale, spec.logit_bias
        self.info = ModelInfo(spec.name, spec.fingerprint, spec.dimensions, *scoring, [*settings.towers])
        roles = [link.role for link in links]
        split, rank = roles.index("split"), roles.index("rank")
        self._before, self._between, self._after = links[:split], links[split + 1 : rank], links[rank + 1 :]
        self._split, self._encode, self._rank = links[split], links[roles.index("encode")], links[rank]
        # Whether a caller may leave its files in shared memory. A user's executor would not find them there.
        self.takes_references = self.shares_memory and not self._before
        self._segments, self._requests = Segments(), 0
        # The items between split and rank, by kind. URLs have their own, so that a slow host holds up no file.
        self._windows: dict[str, Budget] = defaultdict(partial(Budget, reserve=_RESERVE))
        self._one_suspect = asyncio.Lock()
        self._numbers = itertools.count()
        # A user's stage between must see every item, and may treat a text differently each time.
        self._text_cache = settings.text_cache if all(link.role for link in self._between) else 0
        # By language and text.
        self._finished_texts: OrderedDict[tuple[str | None, str], bytes] = OrderedDict()

    @property
    def endpoints(self) -> set[str]:
        return {ENCODE, RANK}.union(
            *(link.endpoints for link in (*self._before, *self._between, *self._after))
        )

    @property
    def devices(self) -> list[str]:
        return [status["device"] for status in self._encode.statuses]

    @property
    def decoders(self) -> int:
        return sum(status.get("decoders", 0) for link in self._between for status in link.statuses)

    def depth(self, tower: Tower) -> int:
        """How many items in flight keep every device busy.

        That is a round running, a round waiting, one in each decoder, and pieces on the way.
        A slow replica is worth a piece only
        when a fast one's queue would take as long, so an uneven pool needs more of those.
        """
        pieces = 1 + round(min(self._encode.spread(tower), _WIDEST_SPREAD))
        one_round = sum(each["batch"].get(tower, 0) * each["concurrency"] for each in self._encode.statuses)
        return 2 * one_round + self.decoders * (tower == "image") + pieces * self._piece_size(tower)

    def capacity(self, tower: Tower, gateways: int = 1) -> Capacity:
        return Capacity(self.depth(tower), gateways, self.decoders, self.takes_references)

    async def run(self, request: Request, caller: Caller) -> Request:
        """The reply, which names the model. `request` is used up."""
        arrived, kept = time.time_ns(), KeptImages()
        request = await self._through(self._before, request)
        kept.take_from(docs_of(request))
        request = await self._through([self._split], request)

        started = time.time_ns()
        self._requests += 1
        try:
            await self._encode_items(request, kept, caller)
        finally:
            self._requests -= 1
            if not self._requests:
                self._segments.close()
        encoded = time.time_ns()

        if request.header.exec_endpoint == RANK:
            name_model(docs_of(request)[0], self._spec)
        request = await self._through([self._rank], request)
        kept.put_back(docs_of(request))
        reply = await self._through(self._after, request)

        # Rounded up, since clip_client divides by this time in whole milliseconds.
        answered = max(time.time_ns(), arrived + _MILLISECOND)
        reply.ClearField("routes")
        for name, start, end in (("gateway", arrived, answered), ("encode", started, encoded)):
            route = reply.routes.add(executor=name)
            route.start_time.FromNanoseconds(start)
            route.end_time.FromNanoseconds(end)
        write_model_info(reply, self.info)
        return reply

    def _piece_size(self, tower: Tower) -> int:
        return max([_SMALLEST_PIECE[tower], *(each["batch"].get(tower, 0) for each in self._encode.statuses)])

    async def _through(
        self, links: Sequence[Link], request: Request, kind: str = "request", attempts: int = _ATTEMPTS
    ) -> Request:
        message: Message = request
        endpoint, items = request.header.exec_endpoint, max(1, len(docs_of(request)))
        for link in links:
            # Preprocess may have sent the items on to encode itself.
            if link.role == "encode" and not any(map(is_pending, docs_of(as_request(message)))):
                continue
            if link.role not in (None, "index"):
                message = await link.call(message, kind, items, attempts)
            elif link.serves(endpoint):
                message = as_request(message)
                # Before split nothing has failed: an error there is one that the client has sent back.
                failed = FailedDocuments([] if link in self._before else docs_of(message))
                # An executor may take a request with no documents to mean all of its own.
                if docs_of(message) or not failed:
                    message = as_request(await link.call(message, kind, items, attempts))
                failed.put_back(docs_of(message))
        return as_request(message)

    async def _encode_items(self, request: Request, kept: KeptImages, caller: Caller) -> None:
        groups: dict[tuple[Tower, str], list[Doc]] = defaultdict(list)
        language = language_of(request)
        for item in pending(request):
            if not self._recall(language, item):
                is_url = item.uri and not (
                    is_data_uri(item.uri) or (self.takes_references and Span.parse(item.uri))
                )
                groups[item.modality, "url" if is_url else item.modality].append(item)
        blank = Request(header=request.header, parameters=request.parameters)
        name_caller(blank, turn := (*caller, next(self._numbers)))

        async def feed(tower: Tower, kind: str, items: list[Doc]) -> None:
            size, window, waiting = self._piece_size(tower), self._windows[kind], len(items)
            send, queued = partial(self._send, blank, kept, kind), metrics.QUEUE_DEPTH.labels(tower)
            queued.inc(waiting)
            try:
                for start in range(0, len(items), size):
                    piece, window.capacity = items[start : start + size], self.depth(tower)
                    with metrics.QUEUE_WAIT.labels(tower).time():
                        hold = await window.take(len(piece), turn, caller if len(items) < size else None)
                    waiting -= len(piece)
                    queued.dec(len(piece))
                    tasks.create_task(self._send_or_isolate(send, piece)).add_done_callback(hold.release)
            finally:
                queued.dec(waiting)

        # The first failure cancels the rest, and is raised as it is.
        try:
            async with asyncio.TaskGroup() as tasks:
                for (tower, kind), items in groups.items():
                    tasks.create_task(feed(tower, kind, items))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _send_or_isolate(self, send: _Send, items: list[Doc]) -> None:
        try:
            await send(items)
        except CallLost as lost:
            if len(items) == 1 and lost.code is Code.TIMEOUT:
                return fail(items[0], lost)
            # An item may be what stops the replicas. Sent one at a time, it takes no others with it.
            for item in items:
                async with self._one_suspect:
                    try:
                        await send([item])
                    except CallLost as error:
                        fail(item, ServiceError(Code.INTERNAL, error.message))

    async def _send(self, blank: Request, kept: KeptImages, kind: str, items: list[Doc]) -> None:
        piece = Request()
        piece.CopyFrom(blank)
        add_docs(docs_of(piece), items)
        with self._sharing(docs_of(piece), kept) if self.shares_memory and kind == "image" else nullcontext():
            kept.put_back(docs_of(piece))
            finished = docs_of(await self._through(self._between, piece, kind, _PIECE_ATTEMPTS))
        if [each.id for each in finished] != [each.id for each in items]:
            raise ServiceError(
                Code.INTERNAL, "an executor between split and rank added, dropped or moved items"
            )
        language = language_of(blank)
        for item, result in zip(items, finished, strict=True):
            self._remember(language, item.text, result)
            item.CopyFrom(result)

    @contextmanager
    def _sharing(self, items: Any, kept: KeptImages) -> Iterator[None]:
        segment, losses, is_unused = None, [link.losses for link in self._between], False
        try:
            try:
                kept.share_files(items, self._spec.image.size, segment := self._segments.take())
            except OSError:
                # With no descriptor or memory to spare, the files that are here go in the message.
                if any(Span.parse(item.uri) for item in items):
                    raise ServiceError(Code.OVERLOADED, "the server has no shared memory to spare") from None
            yield
            # A replica that wakes up late must not write over another piece's pixels.
            is_unused = losses == [link.losses for link in self._between]
        finally:
            if segment:
                self._segments.give_back(segment, is_unused=is_unused)

    def _remember(self, language: str | None, text: str, result: Doc) -> None:
        if self._text_cache and 0 < len(text) <= _LONGEST_CACHED_TEXT and result.HasField("embedding"):
            self._finished_texts[language, text] = result.SerializeToString()
            if len(self._finished_texts) > self._text_cache:
                self._finished_texts.popitem(last=False)

    def _recall(self, language: str | None, item: Doc) -> bool:
        if (finished := self._finished_texts.get((language, item.text))) is None:
            return False
        self._finished_texts.move_to_end((language, item.text))
        item.ParseFromString(finished)
        return True
