"""`twinlens serve`: run the Flow until it is told to stop."""

import argparse
import json
import os
from dataclasses import asdict

from twinlens.cli.flags import add_setting_flags, given_settings
from twinlens.pipeline.settings import FIELDS
from twinlens.pipeline.topology import Topology, load_topology
from twinlens.runtime import launcher
from twinlens.runtime.child import Server
from twinlens.runtime.report import Report
from twinlens.wire.errors import ServiceError


def add_flow_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "flow", nargs="?", metavar="FLOW.yml", help="A Flow's file, or a shipped Flow's name. [default]"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flow_argument(parser)
    add_setting_flags(parser, FIELDS)
    # For `local_server`: a socket that takes the report or the error as JSON, and stops the server when it closes.
    parser.add_argument("--lifeline", type=int, help=argparse.SUPPRESS)
    parser.epilog = (
        "Each flag is also a variable, such as TWINLENS_HTTP_PORT, and a key under the Flow's `with`."
    )


def run(parsed: argparse.Namespace) -> int:
    lifeline = parsed.lifeline

    def on_ready(report: Report) -> None:
        if lifeline is None:
            print(report, flush=True)
        else:
            _send(lifeline, asdict(report))

    try:
        launcher.run(load_topology(parsed.flow, given_settings(parsed)), _make_gateway, on_ready, lifeline)
    except ServiceError as error:
        if lifeline is None:
            raise
        _send(lifeline, {"error": error.message})
        return 1
    return 0


def _make_gateway(topology: Topology, plan: launcher.GatewayPlan) -> Server:
    # Imported after the fork, so that only the gateway carries the web framework.
    from twinlens.gateway.server import Gateway

    return Gateway(topology, plan)


def _send(lifeline: int, message: dict[str, object]) -> None:
    os.write(lifeline, json.dumps(message).encode() + b"\n")
