"""Runs a Flow, or one stage of it, from the first download to the last drained request."""

import gc
import ssl
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial

from twinlens.backends import BackendSpec
from twinlens.executors.encode import choose_for
from twinlens.pipeline.settings import Settings
from twinlens.pipeline.topology import GATEWAY, Topology
from twinlens.runtime.child import Server, serve
from twinlens.runtime.ports import is_loopback, join_address, reserve
from twinlens.runtime.sizing import process_counts
from twinlens.runtime.supervisor import Child, Interrupted, Supervisor
from twinlens.runtime.worker import Worker
from twinlens.system.allocator import keep_buffers_on_the_heap
from twinlens.system.logs import log
from twinlens.wire.errors import Code, ServiceError

_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Report:
    # None for a stage that runs without the gateway.
    model: str | None
    fingerprint: str | None
    devices: list[str]
    grpc: str
    http: str
    pids: dict[str, int]


def prepare(topology: Topology) -> list[BackendSpec]:
    """Download and build the model, and choose each device's precision, one at a time so that timings hold."""
    settings = topology.settings
    model = settings.load_model()
    encoders = topology.stages["encode"] if settings.stage in (None, "encode") else []
    return [choose_for(model, plan.settings).backend for plan in encoders]


def run(topology: Topology, on_ready: Callable[[Report], None], lifeline: int | None = None) -> None:
    settings = topology.settings
    with ExitStack() as held:

        def hold(host: str, port: int) -> int:
            holder = held.enter_context(reserve(host, port))
            if not (is_loopback(holder) or settings.key or settings.no_auth):
                raise ServiceError(
                    Code.SETUP, f"listening on {host} needs TWINLENS_API_KEY, or else --no-auth"
                )
            return holder.getsockname()[1]

        _check_certificate(settings)
        ports = {
            "port": hold(settings.host, settings.port),
            "http_port": hold(settings.host, settings.http_port),
        }

        keep_buffers_on_the_heap(settings.usable_threads)
        supervisor = held.enter_context(Supervisor(settings.stall_timeout, settings.drain_timeout, lifeline))
        # An interruption while starting, or a second one while draining, ends everything at once.
        with suppress(Interrupted):
            backends = supervisor.run_once("prepare", partial(prepare, topology))
            topology = topology.sized(process_counts(settings.usable_threads, backends))
            gateways, workers = _children(topology, ports, hold)
            # The collector's bookkeeping would otherwise copy the shared imports into every child.
            gc.freeze()
            supervisor.start([*workers, *gateways])
            on_ready(_report(settings.model_copy(update=ports), [*gateways, *workers]))
            with suppress(Interrupted):
                supervisor.keep_alive()
            if lifeline is None:
                log.info("finishing the accepted requests")
            supervisor.stop(gateways)
            supervisor.stop(workers)


def _children(
    topology: Topology, ports: dict[str, int], hold: Callable[[str, int], int]
) -> tuple[list[Child], list[Child]]:
    settings = topology.settings.model_copy(update=ports)
    if settings.stage == GATEWAY:
        # A stage's name is a host name there, and those cannot hold an underscore.
        apart = {
            name: [settings.stage_address.format(stage=name.replace("_", "-").lower())]
            for name in topology.stages
        }
        return _gateways(settings, apart, hold), []
    if settings.stage:
        (plan,) = topology.stages[settings.stage]
        plan = replace(plan, settings=plan.settings.model_copy(update=ports))
        return [], [_child(plan.args.name, partial(Worker, plan, settings.host, settings.port))]

    workers = []
    addresses: dict[str, list[str]] = {name: [] for name in topology.stages}
    for name, plans in topology.stages.items():
        for plan in plans:
            port = hold(_LOOPBACK, 0)
            addresses[name].append(join_address(_LOOPBACK, port))
            workers.append(_child(plan.args.name, partial(Worker, plan, _LOOPBACK, port)))
    return _gateways(settings, addresses, hold), workers


def _gateways(
    settings: Settings, stages: dict[str, list[str]], hold: Callable[[str, int], int]
) -> list[Child]:
    count = settings.gateways or 1
    names = [f"{GATEWAY}/rep-{index}" for index in range(count)] if count > 1 else []
    private = {name: join_address(_LOOPBACK, hold(_LOOPBACK, 0)) for name in names}
    return [_child(name, partial(_gateway, name, settings, stages, private)) for name in names or [GATEWAY]]


def _child(name: str, make_server: Callable[[], Server]) -> Child:
    return Child(name, partial(serve, make_server))


def _gateway(name: str, settings: Settings, stages: dict[str, list[str]], gateways: dict[str, str]) -> Server:
    # Imported after the fork, so that only the gateway carries the web framework.
    from twinlens.gateway.server import Gateway

    return Gateway(name, settings, stages, gateways)


def _check_certificate(settings: Settings) -> None:
    if settings.tls_cert:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(
                settings.tls_cert, settings.tls_key, lambda: ""
            )
        except OSError as error:
            files = f"{settings.tls_cert} and {settings.tls_key}"
            raise ServiceError(
                Code.SETUP, f"cannot use {files} as a certificate and its key: {error}"
            ) from None


def _report(settings: Settings, children: list[Child]) -> Report:
    reports = [child.report or {} for child in children]
    secure = "s" if settings.tls_cert and settings.stage in (None, GATEWAY) else ""
    return Report(
        model=reports[0].get("model"),
        fingerprint=reports[0].get("fingerprint"),
        devices=[report["device"] for report in reports if "device" in report],
        grpc=f"grpc{secure}://{join_address(settings.host, settings.port)}",
        http=f"http{secure}://{join_address(settings.host, settings.http_port)}",
        pids={child.name: child.process.pid for child in children if child.process and child.process.pid},
    )
