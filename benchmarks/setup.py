"""What every benchmark is given."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import yaml

from twinlens.pipeline.flow_file import FLOWS
from twinlens.runtime.local import LocalServer, local_server


@dataclass(frozen=True)
class Setup:
    model: str
    photos: list[Path]
    # About how long each figure is timed for.
    seconds: float
    # Holds exported graphs and made-up checkpoints between runs.
    work: Path
    # More arguments for `twinlens serve`. With none, the figures are those of the defaults.
    serve: list[str]

    @contextmanager
    def server(self, *arguments: str) -> Iterator[LocalServer]:
        with local_server([f"--model={self.model}", *self.serve, *arguments]) as server:
            yield server

    def flow_with(self, executor: type) -> str:
        """The file of the default Flow with a subclass in place of encode, or any other executor at the end."""
        flow = self.work / f"{executor.__name__}.yml"
        config = yaml.safe_load((FLOWS / "default.yml").read_text())
        entry = {"uses": executor.__name__, "py_modules": [executor.__module__]}
        if getattr(executor, "role", None) == "encode":
            config["executors"][2] |= entry
        else:
            config["executors"].append({"name": "mine", **entry})
        flow.write_text(yaml.safe_dump(config))
        return str(flow)

    def folder(self, purpose: str) -> Path:
        folder = self.work / f"{Path(self.model).name}-{purpose}"
        folder.mkdir(parents=True, exist_ok=True)
        return folder


def seconds_taken(job: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    job(*arguments)
    return time.perf_counter() - start


def memory_mb(pid: int) -> float:
    """Proportional set size of a process and all that it started, which counts shared pages once."""
    parent = psutil.Process(pid)
    return sum(process.memory_full_info().pss for process in (parent, *parent.children(recursive=True))) / 1e6
