"""The towers that Immich's requests name. Each has processes of its own, whose end gives back all its memory."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from twinlens.model import Model
from twinlens.model.immich import find_source, load_tower
from twinlens.model.spec import Tower
from twinlens.pipeline.pipeline import Pipeline
from twinlens.pipeline.settings import ImmichSettings
from twinlens.pipeline.stages.encode import choose_for
from twinlens.pipeline.topology import Deployment, Topology
from twinlens.runtime.child import helpers, serve
from twinlens.runtime.pool import Pool
from twinlens.runtime.ports import LOOPBACK, join_address, reserve
from twinlens.runtime.worker import ReplicaPlan, Worker
from twinlens.system import metrics
from twinlens.system.logs import as_service_error, log
from twinlens.wire.errors import Code, ServiceError

_CHECK_SECONDS = 0.2
_PROGRESS_SECONDS = 20
# A queue of thousands of photos must not try a failing download once for each.
_RETRY_SECONDS = 3

_Key = tuple[str, Tower]


@dataclass(eq=False)
class _Tower:
    outcome: asyncio.Future[Pipeline | ServiceError] = field(default_factory=asyncio.Future)
    calls: int = 0
    last_used: float = field(default_factory=time.monotonic)


class OnDemand:
    def __init__(
        self,
        topology: Topology,
        settings: ImmichSettings,
        shared: dict[str, Pool],
        new_pool: Callable[[Deployment, list[str], str], Pool],
    ) -> None:
        """`shared` are the stages that serve every model, by name."""
        self.settings, self._topology, self._shared, self._new_pool = settings, topology, shared, new_pool
        [(self._template, self._model_settings)] = topology.models.items()
        self.pools: set[Pool] = set()
        # Those that take new calls. One that has been displaced keeps its room until its calls are done.
        self._towers: dict[_Key, _Tower] = {}
        self._room = asyncio.Semaphore(settings.max_towers)
        self._lives: set[asyncio.Task[None]] = set()
        for key in settings.preloaded:
            self._add(key)

    @asynccontextmanager
    async def use(self, name: str, kind: Tower) -> AsyncIterator[Pipeline]:
        """Waits until the tower is loaded, and keeps it so."""
        if kind not in self._model_settings.towers:
            raise ServiceError(Code.INVALID, f"this server encodes no {kind}s (the towers setting)")
        tower = self._towers.get((name, kind)) or self._add((name, kind))
        tower.calls += 1
        try:
            if isinstance(outcome := await asyncio.shield(tower.outcome), ServiceError):
                raise ServiceError(outcome.code, outcome.message)
            yield outcome
        finally:
            tower.calls, tower.last_used = tower.calls - 1, time.monotonic()

    def _add(self, key: _Key) -> _Tower:
        towers = self._towers
        if len(towers) >= self.settings.max_towers:
            del towers[min(towers, key=lambda each: (towers[each].calls > 0, towers[each].last_used))]
        towers[key] = tower = _Tower()
        self._lives.add(life := asyncio.create_task(self._live(key, tower)))
        life.add_done_callback(self._lives.discard)
        return tower

    async def _live(self, key: _Key, tower: _Tower) -> None:
        label = f"the {key[1]} tower of {key[0]}"
        timeout = None if key in self.settings.preloaded else self._model_settings.idle_timeout

        def is_wanted() -> bool:
            is_idle = bool(timeout and time.monotonic() > tower.last_used + timeout)
            return tower.calls > 0 or (self._towers.get(key) is tower and not is_idle)

        async with self._room, AsyncExitStack() as held:
            try:
                if is_wanted():
                    log.info("Loading %s", label)
                    started, loading = time.monotonic(), asyncio.create_task(self._start(*key, held))
                    while (await asyncio.wait([loading], timeout=_PROGRESS_SECONDS))[1]:
                        log.info("Still loading %s, after %.0f s", label, time.monotonic() - started)
                    tower.outcome.set_result(pipeline := loading.result())
                    log.info("Loaded %s: %s", label, "; ".join(pipeline.devices))
                    while is_wanted():  # noqa: ASYNC110  (time alone can end it)
                        await asyncio.sleep(_CHECK_SECONDS)
                    log.info("Unloading %s", label)
            except Exception as raised:
                error = as_service_error(raised, "loading")
                log.error("%s", message := f"cannot load {label}: {error}")
                tower.outcome.set_result(ServiceError(error.code, message))
                await asyncio.sleep(_RETRY_SECONDS)
            # With no wait since the last look at its calls, so that none can arrive between.
            if self._towers.get(key) is tower:
                del self._towers[key]

    async def _start(self, name: str, kind: Tower, held: AsyncExitStack) -> Pipeline:
        changes = {"model": name, "towers": (kind,), "idle_timeout": None}
        stages = [
            [replace(each, settings=each.settings.model_copy(update=changes)) for each in stage]
            for stage in self._topology.stages_of(self._template)
        ]
        encoders = next(stage for stage in stages if stage[0].role == "encode")
        model = await helpers.run("its build", partial(_build, self.settings, encoders))

        async def start_stage(stage: list[Deployment]) -> Pool:
            if not stage[0].model:
                return self._shared[stage[0].name]
            addresses = []
            for each in stage:
                for index, settings in enumerate(each.replicas()):
                    port = held.enter_context(reserve(LOOPBACK, 0)).getsockname()[1]
                    label = f"{each.name}/{name}/{kind}-{index}"
                    plan = ReplicaPlan(label, each, settings, model, LOOPBACK, port)
                    main = partial(serve, partial(Worker, self._topology, plan))
                    await held.enter_async_context(helpers.keep(label, main))
                    addresses.append(join_address(LOOPBACK, port))
            first = replace(stage[0], name=f"{stage[0].name}/{name}/{kind}")
            pool = self._new_pool(first, addresses, model.spec.fingerprint)
            held.callback(metrics.READY_REPLICAS.labels(first.name).set, 0)
            held.push_async_callback(pool.close)
            self.pools.add(pool)
            held.callback(self.pools.remove, pool)
            await pool.wait_ready()
            return pool

        links = [await start_stage(stage) for stage in stages]
        shares_memory = self._topology.shares_memory(self._template)
        return Pipeline(links, model.spec, encoders[0].settings, shares_memory=shares_memory)


def _build(immich: ImmichSettings, encoders: list[Deployment]) -> Model:
    """Download and build a tower, and choose each device's precision."""
    os.environ.update(encoders[0].entry.env)
    own = encoders[0].settings
    source = find_source(own.model, immich.immich_cache, immich.revision, own.cache_dir, immich.max_downloads)
    model = load_tower(own.model, source, own.towers[0], own.cache_dir)
    for each in encoders:
        os.environ.update(each.entry.env)
        for settings in each.replicas():
            choose_for(model, settings)
    return model
