"""A private server for the length of a `with` block, as tests and benchmarks need."""

import json
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

from twinlens.runtime.report import Report, ServedModel
from twinlens.wire.errors import Code, ServiceError


@dataclass(frozen=True)
class LocalServer(Report):
    process: "subprocess.Popen[bytes]"

    @property
    def devices(self) -> list[str]:
        return [device for model in self.models for device in model.devices]


@contextmanager
def local_server(
    arguments: Sequence[str] = (), *, env: Mapping[str, str] | None = None, stderr: IO[Any] | None = None
) -> Iterator[LocalServer]:
    """Run `twinlens serve` on free loopback ports. It ends with this process, however that ends."""
    ours, theirs = socket.socketpair()
    # -P keeps the user's folder, which may hold anything, off the import path.
    command = [sys.executable, "-P", "-m", "twinlens", "serve", f"--lifeline={theirs.fileno()}"]
    command += ["--host=127.0.0.1", "--port=0", "--http-port=0", *arguments]
    with theirs:
        process = subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=stderr or 2,
            stderr=stderr,
            pass_fds=[theirs.fileno()],
            # Ctrl-C is for this process, which then ends the server by closing the lifeline.
            start_new_session=True,
        )
    with process, ours, ours.makefile("rb") as reports:
        report = json.loads(reports.readline() or '{"error": "the server did not start"}')
        if "error" in report:
            raise ServiceError(Code.SETUP, report["error"])
        report["models"] = [ServedModel(*each) for each in report["models"]]
        yield LocalServer(**report, process=process)
