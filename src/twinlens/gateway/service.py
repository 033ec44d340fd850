"""What the gRPC and HTTP fronts share: endpoints, limits, admission, readiness and metrics."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath

from twinlens.gateway import guard
from twinlens.gateway.siblings import Siblings
from twinlens.model.names import canonical_name
from twinlens.model.spec import TOWERS, ModelSpec, Tower
from twinlens.pipeline.pipeline import Pipeline
from twinlens.pipeline.settings import Settings
from twinlens.runtime.auth import stage_key
from twinlens.runtime.pool import Pool
from twinlens.system import metrics
from twinlens.system.budget import Budget
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.messages import ENCODE, FINGERPRINT_KEY, RANK, Request
from twinlens.wire.requests import (
    ITEM_ERRORS,
    RESULTS,
    Capacity,
    ModelInfo,
    docs_of,
    write_capacity,
    write_model_info,
)

_MILLISECOND = 1_000_000
_UPLOAD_SECONDS = 10
# Two huge requests can run at once, and still leave room for small ones.
_LARGEST_SHARE = 0.45


@dataclass(frozen=True)
class Job:
    """A request that has passed the guard."""

    request: Request
    lane: Tower
    items: int
    # Of the lane's limit on work in flight.
    share: float


class Service:
    def __init__(
        self, settings: Settings, spec: ModelSpec, stages: Mapping[str, Sequence[str]], siblings: Siblings
    ) -> None:
        """`stages` gives each stage's addresses, in the Flow's order."""
        self.settings = settings
        self.info = ModelInfo(
            spec.name,
            spec.fingerprint,
            spec.dimensions,
            spec.logit_scale,
            spec.logit_bias,
            [*settings.towers],
        )
        self.draining = False
        self._siblings = siblings
        metadata = ((FINGERPRINT_KEY, spec.fingerprint), ("authorization", stage_key(settings.key) or ""))
        pools = [Pool(name, targets, metadata, settings.restart_wait) for name, targets in stages.items()]
        self.pipeline = Pipeline(pools, settings.text_cache)
        # Two lanes, so that a search phrase is never refused because someone is indexing photos.
        self._admission = {lane: Budget() for lane in TOWERS}
        for lane, budget in self._admission.items():
            metrics.ADMITTED.labels(lane).set_function(partial(getattr, budget, "used"))

    @property
    def problem(self) -> str | None:
        """Why the server is not ready, if it is not."""
        if self.draining:
            return "the server is shutting down"
        return next((pool.problem for pool in self.pipeline.pools if not pool.ready), None)

    @property
    def devices(self) -> list[str]:
        return [replica.status["device"] for replica in self.pipeline.encoders.ready if replica.status]

    def check_model_name(self, name: str) -> None:
        served = (self.info.model, PurePath(self.info.model).name)
        if canonical_name(name).lower() not in {canonical_name(form).lower() for form in served}:
            raise ServiceError(Code.NOT_FOUND, f"this server has {self.info.model}, not {name[:100]!r}")

    def call(self, request: Request, size: int) -> asyncio.Task[Request]:
        """Start on a request that took `size` bytes to send, or refuse it at once if the server is full."""
        job = self.check(request, size)
        self._admit_now(job.lane, job.share)
        return self._start(job)

    @contextmanager
    def room_for_images(self, size: int) -> Iterator[None]:
        """Keep room while an announced request arrives, or refuse it unread."""
        guard.check_size(size, self.settings)
        self._admit_now("image", share := self._share(1, size))
        with ExitStack() as held:
            held.callback(self._admission["image"].give_back, share)
            # A stalled upload must not keep others out.
            held.callback(asyncio.get_running_loop().call_later(_UPLOAD_SECONDS, held.close).cancel)
            yield

    async def start_in_turn(self, job: Job) -> asyncio.Task[Request]:
        """Wait for room, then start the job. This is how a stream is slowed."""
        await self._admission[job.lane].take(job.share)
        return self._start(job)

    def check(self, request: Request, size: int) -> Job:
        if _is_profile_call(request):
            request.parameters[ITEM_ERRORS] = True
        load = guard.check(request, size, self.settings)
        request.header.exec_endpoint = self._endpoint(request.header.exec_endpoint)
        # Nothing that a client sends may steer the stages.
        request.header.ClearField("target_executor")
        request.header.ClearField("status")
        if RESULTS in request.parameters.fields:
            del request.parameters[RESULTS]
        items = max(1, load.items)
        return Job(request, "image" if load.has_images else "text", items, self._share(items, size))

    async def metrics_page(self) -> bytes:
        # Stages that run apart are scraped apart.
        pools = [] if self.settings.stage else self.pipeline.pools
        replicas = {each.status["name"]: each for pool in pools for each in pool.ready if each.status}
        snapshots = await asyncio.gather(*(replica.metrics() for replica in replicas.values()))
        return metrics.page(await self._siblings.snapshots() | dict(zip(replicas, snapshots, strict=True)))

    async def close(self) -> None:
        await asyncio.gather(*(pool.close() for pool in self.pipeline.pools))

    def _share(self, items: int, size: int) -> float:
        limits = self.settings
        return min(_LARGEST_SHARE, max(items / limits.max_items_in_flight, size / limits.max_bytes_in_flight))

    def _admit_now(self, lane: Tower, share: float) -> None:
        if not self._admission[lane].try_take(share):
            raise ServiceError(Code.OVERLOADED, "the server is full: try again shortly")

    def _start(self, job: Job) -> asyncio.Task[Request]:
        task = asyncio.create_task(self._run(job.request, job.lane))
        budget, share = self._admission[job.lane], job.share
        task.add_done_callback(lambda _: budget.give_back(share))
        return task

    async def _run(self, request: Request, lane: Tower) -> Request:
        timings = Request()
        whole, encode = timings.routes.add(executor="gateway"), timings.routes.add(executor="encode")
        whole.start_time.GetCurrentTime()
        with metrics.STAGE_SECONDS.time():
            # Split's reply replaces the request, whose images must not stay in memory beside it.
            work = self.pipeline.run(request, encode)
            del request
            reply = await work
        # Rounded up, since clip_client divides by this time in whole milliseconds.
        whole.end_time.GetCurrentTime()
        whole.end_time.FromNanoseconds(
            max(whole.end_time.ToNanoseconds(), whole.start_time.ToNanoseconds() + _MILLISECOND)
        )
        reply.ClearField("routes")
        reply.MergeFrom(timings)
        write_model_info(reply, self.info)
        write_capacity(reply, Capacity(self.pipeline.depth(lane), self._siblings.gateways))
        return reply

    def _endpoint(self, asked: str) -> str:
        if asked in ("", "/"):
            return ENCODE
        for ours in (ENCODE, RANK):
            if asked.startswith(f"{ours}/"):
                self.check_model_name(asked.removeprefix(f"{ours}/"))
                return ours
        known = sorted({ENCODE, RANK}.union(*(pool.endpoints for pool in self.pipeline.pools)))
        if asked not in known:
            raise ServiceError(
                Code.NOT_FOUND, f"no endpoint {asked[:100]!r}: this Flow has {', '.join(known)}"
            )
        return asked


def _is_profile_call(request: Request) -> bool:
    """clip_client's `profile()` times one empty text. Its error goes on the document, as the call must succeed."""
    docs = docs_of(request)
    bare = request.header.exec_endpoint == "/" and set(request.parameters) == {RESULTS} and len(docs) == 1
    return bare and not docs[0].HasField("content") and not docs[0].uri
