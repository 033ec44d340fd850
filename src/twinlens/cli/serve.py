"""`twinlens serve`: run the Flow until it is told to stop."""

import argparse
import json
import os
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING

from twinlens.cli.flags import add_setting_flags, given_settings
from twinlens.pipeline.settings import Settings
from twinlens.wire.errors import ServiceError

if TYPE_CHECKING:
    from twinlens.runtime.launcher import Report


def add_flow_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "flow", nargs="?", metavar="FLOW.yml", help="A Flow's file, or a shipped Flow's name. [cpu]"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flow_argument(parser)
    add_setting_flags(parser, Settings.model_fields)
    # For `local_server`: a socket that takes the report or the error as JSON, and stops the server when it closes.
    parser.add_argument("--lifeline", type=int, help=argparse.SUPPRESS)
    parser.epilog = (
        "Each flag is also a variable, such as TWINLENS_HTTP_PORT, and a key under the Flow's `with`."
    )


def run(parsed: argparse.Namespace) -> int:
    from twinlens.pipeline.topology import load_topology
    from twinlens.runtime import launcher

    lifeline = parsed.lifeline
    on_ready = _print_report if lifeline is None else lambda report: _send(lifeline, asdict(report))
    try:
        launcher.run(load_topology(parsed.flow, given_settings(parsed)), on_ready, lifeline)
    except ServiceError as error:
        if lifeline is None:
            raise
        _send(lifeline, {"error": error.message})
        return 1
    return 0


def _print_report(report: "Report") -> None:
    rows = [
        ("model", report.model),
        ("fingerprint", report.fingerprint),
        *(("device", device) for device in report.devices),
        ("gRPC", report.grpc),
        ("HTTP", report.http),
    ]
    print("twinlens is ready", *(f"  {name:<12} {value}" for name, value in rows if value), sep="\n")
    sys.stdout.flush()


def _send(lifeline: int, message: dict[str, object]) -> None:
    os.write(lifeline, json.dumps(message).encode() + b"\n")
