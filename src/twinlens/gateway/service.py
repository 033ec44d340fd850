"""What the gRPC and HTTP fronts share: models, endpoints, limits, admission, readiness and metrics."""

import asyncio
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import pairwise

from twinlens.gateway import guard
from twinlens.gateway.admission import Admission, Load
from twinlens.gateway.connections import Peer
from twinlens.gateway.gateway_group import GatewayGroup
from twinlens.gateway.on_demand import OnDemand
from twinlens.pipeline.endpoints import read_endpoint, resolve_model
from twinlens.pipeline.items import rough_count
from twinlens.pipeline.pipeline import Pipeline
from twinlens.pipeline.settings import ModelSettings
from twinlens.pipeline.topology import Deployment, Topology
from twinlens.runtime.launcher import GatewayPlan
from twinlens.runtime.pool import Pool
from twinlens.runtime.replica import stage_metadata
from twinlens.system import metrics
from twinlens.system.long_work import run_aside_if_many
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.messages import Request
from twinlens.wire.requests import (
    ITEM_ERRORS,
    MODEL,
    PREVIEW,
    RESULTS,
    docs_of,
    parameter,
    write_capacity,
)
from twinlens.wire.search import SEARCH, read_search


@dataclass
class Job:
    """A request that has passed the guard."""

    request: Request
    load: Load
    pipeline: Pipeline
    peer: Peer


class Service:
    def __init__(
        self, topology: Topology, plan: GatewayPlan, admission: Admission, group: GatewayGroup
    ) -> None:
        self.settings, self.limits, self.admission = topology.server, topology.limits, admission
        self.draining = False
        self._group = group
        self.has_index = any(each.role == "index" for each in topology.deployments)
        # By the name of a stage's first deployment.
        self._pools: dict[str, Pool] = {}
        # The replicas that this server starts itself. Others come and go on their own.
        started = (each for each in topology.standing if not each.entry.external and not self.settings.stage)
        self._own_addresses = {address for each in started for address in plan.targets[each.name]}

        def pool(stage: list[Deployment]) -> Pool:
            first = stage[0]
            if first.name not in self._pools:
                fingerprint = plan.models[first.model].spec.fingerprint if first.model else ""
                targets = [target for each in stage for target in plan.targets[each.name]]
                self._pools[first.name] = self._new_pool(first, targets, fingerprint)
            return self._pools[first.name]

        def pipeline(model: str, settings: ModelSettings) -> Pipeline:
            pools, spec = [*map(pool, topology.stages_of(model))], plan.models[model].spec
            made = Pipeline(pools, spec, settings, shares_memory=topology.shares_memory(model))
            for first, second in pairwise(pools):
                if (first.role, second.role) == ("preprocess", "encode") and not made.shares_memory:
                    first.onward = second
            return made

        # The first is the default.
        models = {} if topology.immich else topology.models
        self.pipelines = {name: pipeline(name, settings) for name, settings in models.items()}
        self.on_demand: OnDemand | None = None
        if topology.immich:
            shared = {each.name: pool([each]) for each in topology.standing}
            self.on_demand = OnDemand(topology, topology.immich, shared, self._new_pool)

    def _new_pool(self, first: Deployment, targets: list[str], fingerprint: str) -> Pool:
        metadata = stage_metadata(self.settings.key, fingerprint)
        return Pool(first.name, first.role, targets, metadata, self.settings.restart_wait)

    @property
    def has_started(self) -> bool:
        return self._own_addresses <= {each.address for pool in self._pools.values() for each in pool.ready}

    @property
    def problem(self) -> str | None:
        """Why the server is not ready, if it is not."""
        if self.draining:
            return "the server is shutting down"
        return next((pool.problem for pool in self._pools.values() if not pool.ready), None)

    def pipeline(self, model: str | None) -> Pipeline:
        return self.pipelines[resolve_model(model, [*self.pipelines])]

    async def check(self, request: Request, size: int, peer: Peer) -> Job:
        """`size` is how many bytes the request took to send."""
        if _is_profile_call(request):
            request.parameters[ITEM_ERRORS] = True
        load = await run_aside_if_many(rough_count(request), guard.check, request, size, self.limits)
        endpoint, model = read_endpoint(request.header.exec_endpoint)
        pipeline = self.pipeline(model or str(parameter(request, MODEL) or ""))
        if endpoint not in (known := pipeline.endpoints):
            message = f"no endpoint {endpoint[:100]!r}: this Flow has {', '.join(sorted(known))}"
            raise ServiceError(Code.NOT_FOUND, message)
        request.header.exec_endpoint = endpoint
        if not all(pipeline.takes_references and span.is_reachable() for span in load.shared):
            raise ServiceError(Code.FORBIDDEN, "the server cannot read that shared memory: send the files")
        if endpoint == SEARCH and self.has_index:
            # Its matches take room as if it had brought them.
            limit, _ = read_search(request, load.items, self.limits.max_items)
            load = replace(load, items=load.items * limit)
        # Nothing that a client sends may steer the stages.
        request.header.ClearField("target_executor")
        request.header.ClearField("status")
        for name in {RESULTS, PREVIEW}.intersection(request.parameters.fields):
            del request.parameters[name]
        return Job(request, load, pipeline, peer)

    async def answer(self, job: Job, held: ExitStack, *, waits: bool = False) -> Request:
        """The job's room is kept until `held` closes, which must be once its reply has been sent."""
        await self.admission.admit(job.load, job.peer, held, waits=waits)
        return await self.run(job)

    async def run(self, job: Job) -> Request:
        """Do a job that has been admitted."""
        # Its images must not stay in memory beside the stages' copies.
        work, job.request = job.pipeline.run(job.request, job.peer), None
        with metrics.STAGE_SECONDS.time():
            reply = await work
        write_capacity(reply, job.pipeline.capacity(job.load.kind, self._group.size))
        return reply

    async def metrics_page(self) -> bytes:
        # Stages that run apart are scraped apart.
        ready = [
            each
            for pool in self._pools.values()
            for each in pool.ready
            if each.address in self._own_addresses
        ]
        if self.on_demand:
            ready += [each for pool in self.on_demand.pools for each in pool.ready]
        replicas = {each.status["name"]: each for each in ready if each.status}
        snapshots = await asyncio.gather(*(replica.metrics() for replica in replicas.values()))
        return metrics.page(await self._group.snapshots() | dict(zip(replicas, snapshots, strict=True)))

    async def close(self) -> None:
        await asyncio.gather(*(pool.close() for pool in self._pools.values()))


def _is_profile_call(request: Request) -> bool:
    """clip_client's `profile()` times one empty text. Its error goes on the document, as the call must succeed."""
    docs = docs_of(request)
    bare = request.header.exec_endpoint == "/" and set(request.parameters) == {RESULTS} and len(docs) == 1
    return bare and not docs[0].HasField("content") and not docs[0].uri
