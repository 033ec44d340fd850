"""`twinlens build`: fill the cache, so that a later `serve` starts quickly, offline and read-only."""

import argparse

from twinlens.cli.flags import MODEL_SETTINGS, add_setting_flags, given_settings
from twinlens.cli.serve import add_flow_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flow_argument(parser)
    add_setting_flags(parser, MODEL_SETTINGS)


def run(parsed: argparse.Namespace) -> int:
    from twinlens.pipeline.topology import load_topology
    from twinlens.runtime.launcher import prepare

    topology = load_topology(parsed.flow, given_settings(parsed))
    prepare(topology)
    print(f"{topology.settings.model} is ready in {topology.settings.cache_dir}")
    return 0
