"""`twinlens doctor`: which back ends this machine can use, and what the others lack."""

import argparse
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from twinlens.backends import RUNTIMES, BackendSpec, load_runtime, parse_backend
from twinlens.model.failure import as_setup_error
from twinlens.wire.errors import ServiceError

_PATIENCE_SECONDS = 60
# Runtimes print to standard output too.
_MARK = "twinlens-finding "


class Finding(NamedTuple):
    usable: bool
    # The precisions, or else the reason and the fix.
    detail: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "specs", nargs="*", metavar="SPEC", help="Check only these back ends, and fail unless all are usable."
    )


def run(parsed: argparse.Namespace) -> int:
    named = [parse_backend(spec) for given in parsed.specs for spec in given.split(",")]
    specs = named or [
        parse_backend(f"{name}:{each}") for name, info in RUNTIMES.items() for each in info.devices
    ]
    by_runtime = {spec.runtime: [other for other in specs if other.runtime == spec.runtime] for spec in specs}
    with ThreadPoolExecutor(len(by_runtime)) as pool:
        findings = {spec: f for found in pool.map(_examine, by_runtime.values()) for spec, f in found.items()}

    width = max(len(str(spec)) for spec in findings)
    for spec, (usable, detail) in findings.items():
        print(f"{spec!s:<{width}}  {'usable' if usable else 'unusable':<8}  {detail}")
    enough = all if named else any
    return 0 if enough(finding.usable for finding in findings.values()) else 1


def _examine(specs: list[BackendSpec]) -> dict[BackendSpec, Finding]:
    """In a child process, since a runtime may abort or hang. A new child takes up the devices after that one."""
    findings: dict[BackendSpec, Finding] = {}
    while left := [spec for spec in specs if spec not in findings]:
        command = [sys.executable, "-P", "-m", __name__, *map(str, left)]
        try:
            done = subprocess.run(command, capture_output=True, timeout=_PATIENCE_SECONDS, check=False)
            output, end = done.stdout, _describe_end(done)
        except subprocess.TimeoutExpired as expired:
            output, end = expired.stdout or b"", f"gave no answer in {_PATIENCE_SECONDS} s"
        lines = output.decode(errors="replace").splitlines()
        found = [Finding(*json.loads(line.partition(_MARK)[2])) for line in lines if _MARK in line]
        found.append(Finding(False, f"its check {end}; reinstall the runtime or the device's driver"))
        findings.update(zip(left, found, strict=False))
    return findings


def _describe_end(done: subprocess.CompletedProcess[bytes]) -> str:
    status = done.returncode
    how = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"
    return ": ".join([how, *done.stderr.decode(errors="replace").strip().splitlines()[-1:]])


def _check(spec: BackendSpec) -> Finding:
    prefix = f"{spec} cannot be used"
    try:
        with as_setup_error(prefix):
            runtime = load_runtime(spec.runtime)
            runtime.check(spec)
            return Finding(True, ", ".join(runtime.precisions(spec)))
    except ServiceError as error:
        return Finding(False, error.message.removeprefix(f"{prefix}: "))


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        print(_MARK + json.dumps(_check(parse_backend(argument))), flush=True)
