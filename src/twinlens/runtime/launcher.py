"""Runs a Flow, or one stage of it, from the first download to the last drained request."""

import gc
import os
import ssl
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from twinlens.backends import BackendSpec
from twinlens.model import Model
from twinlens.pipeline.flow_file import GATEWAY
from twinlens.pipeline.settings import ModelSettings, ServerSettings
from twinlens.pipeline.stages.encode import choose_for
from twinlens.pipeline.topology import Deployment, Topology, share_out
from twinlens.runtime.child import Server, serve
from twinlens.runtime.ports import LOOPBACK, is_loopback, join_address, reserve
from twinlens.runtime.report import Report, ServedModel
from twinlens.runtime.sizing import process_counts
from twinlens.runtime.supervisor import Child, Interrupted, Supervisor
from twinlens.runtime.worker import ReplicaPlan, Worker
from twinlens.system.allocator import keep_buffers_on_the_heap
from twinlens.system.logs import log
from twinlens.wire.errors import Code, ServiceError


class GatewayPlan(NamedTuple):
    name: str
    models: Mapping[str, Model]
    # Of each deployment, by its name. Every address of a host is a replica.
    targets: Mapping[str, list[str]]
    # The private address of every gateway, by its name, if there are several.
    gateways: Mapping[str, str]


MakeGateway = Callable[[Topology, GatewayPlan], Server]


def prepare(
    topology: Topology, supervisor: Supervisor, *, repair: bool = False
) -> tuple[dict[str, Model], list[BackendSpec]]:
    """Download and build the models, and choose each device's precision, one at a time so that timings hold."""

    def run_for(deployment: Deployment, job: Callable[[], Any]) -> Any:
        def with_its_variables() -> Any:
            os.environ.update(deployment.entry.env)
            return job()

        return supervisor.run_once("prepare", with_its_variables)

    models: dict[str, Model] = {}
    backends = []
    # Encode comes first, since its variables may be what a download needs.
    for each in sorted(topology.standing, key=lambda each: each.role != "encode"):
        if each.model and topology.server.stage in (None, GATEWAY, each.name):
            if each.model not in models:
                models[each.model] = run_for(each, each.settings.load_model)
                if repair:
                    run_for(each, models[each.model].repair)
            if each.role == "encode" and topology.server.stage != GATEWAY:
                for settings in _replicas(topology, each, 1):
                    backends.append(run_for(each, partial(choose_for, models[each.model], settings)).backend)
    return models, backends


def run(
    topology: Topology,
    make_gateway: MakeGateway,
    on_ready: Callable[[Report], None],
    lifeline: int | None = None,
) -> None:
    server, cores = topology.server, next(iter(topology.models.values())).usable_threads
    with ExitStack() as held:

        def hold(host: str = LOOPBACK, port: int = 0) -> int:
            holder = held.enter_context(reserve(host, port))
            if not (is_loopback(holder) or server.key or server.no_auth):
                raise ServiceError(
                    Code.SETUP, f"listening on {host} needs TWINLENS_API_KEY, or else --no-auth"
                )
            return holder.getsockname()[1]

        _check_certificate(server)
        ports = {"port": hold(server.host, server.port), "http_port": hold(server.host, server.http_port)}
        topology = replace(topology, server=server.model_copy(update=ports))

        keep_buffers_on_the_heap(cores)
        supervisor = held.enter_context(
            Supervisor(topology.limits.stall_timeout, server.drain_timeout, lifeline)
        )
        # An interruption while starting, or a second one while draining, ends everything at once.
        with suppress(Interrupted):
            models, backends = prepare(topology, supervisor)
            counts = process_counts(cores, backends)
            plans = _replica_plans(topology, models, counts, hold)
            workers = [Child(plan.name, partial(serve, partial(Worker, topology, plan))) for plan in plans]
            gateways = [
                Child(plan.name, partial(serve, partial(make_gateway, topology, plan)))
                for plan in _gateway_plans(topology, models, plans, server.gateways or counts[GATEWAY], hold)
            ]
            # The collector's bookkeeping would otherwise copy the shared imports into every child.
            gc.freeze()
            supervisor.start([*workers, *gateways])
            on_ready(_report(topology, models, plans, [*gateways, *workers]))
            with suppress(Interrupted):
                supervisor.keep_alive()
            if lifeline is None:
                log.info("finishing the accepted requests")
            supervisor.stop(gateways)
            supervisor.stop(workers)


def _replicas(topology: Topology, deployment: Deployment, usual: int) -> list[ModelSettings]:
    """The settings of those that run here. A stage that runs alone is one replica, with all the processors."""
    if stage := topology.server.stage:
        return share_out(deployment.settings, 1, deployment.role) if stage == deployment.name else []
    return [] if deployment.entry.external else deployment.replicas(usual)


def _replica_plans(
    topology: Topology, models: dict[str, Model], counts: dict[str, int], hold: Callable[[], int]
) -> list[ReplicaPlan]:
    server, plans = topology.server, []
    for each in topology.standing:
        for index, settings in enumerate(_replicas(topology, each, counts.get(each.role or "", 1))):
            address = (server.host, server.port) if server.stage else (LOOPBACK, hold())
            plans.append(
                ReplicaPlan(
                    f"{each.name}/rep-{index}", each, settings, models.get(each.model or ""), *address
                )
            )
    return plans


def _gateway_plans(
    topology: Topology,
    models: dict[str, Model],
    replicas: list[ReplicaPlan],
    count: int,
    hold: Callable[[], int],
) -> list[GatewayPlan]:
    server = topology.server
    if server.stage not in (None, GATEWAY):
        return []

    def targets(deployment: Deployment) -> list[str]:
        if server.stage and not deployment.entry.external:
            # A stage's name is a host name there, and those cannot hold an underscore.
            return [server.stage_address.format(stage=deployment.name.replace("_", "-").lower())]
        here = [(plan.host, plan.port) for plan in replicas if plan.deployment is deployment]
        return [join_address(*address) for address in here or deployment.entry.addresses]

    names = [f"{GATEWAY}/rep-{index}" for index in range(count)] if count > 1 else []
    private = {name: join_address(LOOPBACK, hold()) for name in names}
    by_name = {each.name: targets(each) for each in topology.deployments}
    return [GatewayPlan(name, models, by_name, private) for name in names or [GATEWAY]]


def _check_certificate(server: ServerSettings) -> None:
    if server.tls_cert:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(
                server.tls_cert, server.tls_key, lambda: ""
            )
        except OSError as error:
            files = f"{server.tls_cert} and {server.tls_key}"
            raise ServiceError(
                Code.SETUP, f"cannot use {files} as a certificate and its key: {error}"
            ) from None


def _report(
    topology: Topology, models: dict[str, Model], plans: list[ReplicaPlan], children: list[Child]
) -> Report:
    server, reports = topology.server, {child.name: child.report or {} for child in children}

    def served(name: str) -> ServedModel:
        own = [
            reports[plan.name]
            for plan in plans
            if (plan.deployment.model, plan.deployment.role) == (name, "encode")
        ]
        return ServedModel(name, models[name].spec.fingerprint, [report["device"] for report in own])

    secure = "s" if server.tls_cert and server.stage in (None, GATEWAY) else ""
    return Report(
        models=[served(name) for name in topology.models if name in models],
        passed_over=[
            *dict.fromkeys(line for each in reports.values() for line in each.get("passed_over", ()))
        ],
        grpc="" if topology.immich else f"grpc{secure}://{join_address(server.host, server.port)}",
        http=f"http{secure}://{join_address(server.host, server.http_port)}",
        pids={child.name: child.process.pid for child in children if child.process and child.process.pid},
    )
