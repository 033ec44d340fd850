"""Other servers, started for the length of a measurement."""

import json
import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from twinlens.runtime.ports import reserve

QUIET = {"DO_NOT_TRACK": "1", "INFINITY_ANONYMOUS_USAGE_STATS": "0", "HF_HUB_OFFLINE": "1"}


def free_port() -> int:
    with reserve("127.0.0.1", 0) as holder:
        return holder.getsockname()[1]


def stock_flow(python: str | Path, port: int, uses: str, uses_with: dict[str, Any]) -> list[str]:
    return [
        str(python),
        "-P",
        str(Path(__file__).with_name("stock_flow.py")),
        str(port),
        uses,
        json.dumps(uses_with),
    ]


@contextmanager
def listening(command: Sequence[str], port: int, log: Path, **variables: str) -> Iterator[int]:
    """Yields the process's id once its port is open. Any error carries the end of its log."""
    with log.open("w") as output:
        environment = {name: value for name, value in os.environ.items() if name != "OPENBLAS_NUM_THREADS"}
        process = subprocess.Popen(
            command, env=environment | QUIET | variables, stdout=output, stderr=output, start_new_session=True
        )
    try:
        while not is_open(port):
            if process.poll() is not None:
                raise RuntimeError(f"{command[0]} did not start: it ended with {process.returncode}")
            time.sleep(0.5)
        yield process.pid
    except Exception as error:
        error.add_note(f"The end of {log}:\n{log.read_text(errors='replace')[-6000:]}")
        raise
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def is_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
