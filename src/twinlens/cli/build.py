"""`twinlens build`: fill the cache, so that a later `serve` starts quickly, offline and read-only."""

import argparse

from twinlens.cli.flags import MODEL_SETTINGS, add_setting_flags, given_settings
from twinlens.cli.serve import add_flow_argument
from twinlens.model import cache
from twinlens.pipeline.topology import load_topology
from twinlens.runtime.launcher import prepare
from twinlens.runtime.supervisor import Interrupted, Supervisor
from twinlens.wire.errors import Code, ServiceError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flow_argument(parser)
    add_setting_flags(parser, MODEL_SETTINGS)
    parser.add_argument(
        "--keep-graphs", action="store_true", help="For a cache that other kinds of machine will read."
    )


def run(parsed: argparse.Namespace) -> int:
    topology = load_topology(parsed.flow, given_settings(parsed))
    if topology.immich:
        raise ServiceError(
            Code.SETUP, "a server for Immich builds each tower when it is first used or preloaded"
        )
    for settings in topology.models.values() if parsed.keep_graphs else ():
        cache.keep_graphs(settings.cache_dir)
    with Supervisor(topology.limits.stall_timeout, topology.server.drain_timeout, None) as supervisor:
        try:
            models, _ = prepare(topology, supervisor, repair=True)
        except Interrupted:
            raise KeyboardInterrupt from None
    for name in models:
        print(f"{name} is ready in {topology.models[name].cache_dir}")
    return 0
