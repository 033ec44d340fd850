"""`twinlens doctor`: which back ends this machine can use, and what the others lack."""

import argparse
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from twinlens.backends import DEVICES, BackendSpec, load_runtime, parse_backend
from twinlens.model.failure import as_setup_error
from twinlens.system.cpus import usable_cpus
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
    specs = named or list(map(parse_backend, DEVICES))
    with ThreadPoolExecutor(usable_cpus()) as pool:
        findings = dict(zip(specs, pool.map(_examine, specs), strict=True))

    width = max(len(str(spec)) for spec in findings)
    for spec, (usable, detail) in findings.items():
        print(f"{spec!s:<{width}}  {'usable' if usable else 'unusable':<8}  {detail}")
    enough = all if named else any
    return 0 if enough(finding.usable for finding in findings.values()) else 1


def _examine(spec: BackendSpec) -> Finding:
    """In a child process, since a runtime may abort or hang."""
    command = [sys.executable, "-P", "-m", __name__, str(spec)]
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", timeout=_PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        end = f"gave no answer in {_PATIENCE_SECONDS} s"
    else:
        if _MARK in done.stdout:
            return Finding(*json.loads(done.stdout.partition(_MARK)[2].splitlines()[0]))
        status = done.returncode
        how = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"
        end = ": ".join([how, *done.stderr.strip().splitlines()[-1:]])
    return Finding(False, f"its check {end}; reinstall the runtime or the device's driver")


def _check(spec: BackendSpec) -> Finding:
    prefix = f"{spec} cannot be used"
    try:
        with as_setup_error(prefix):
            return Finding(True, ", ".join(load_runtime(spec.runtime).check(spec)))
    except ServiceError as error:
        return Finding(False, error.message.removeprefix(f"{prefix}: "))


if __name__ == "__main__":
    print(_MARK + json.dumps(_check(parse_backend(sys.argv[1]))), flush=True)
