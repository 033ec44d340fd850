"""Loads and calls an executor through Jina. Every use of Jina's private classes is here.

Jina's own server is not used. It unpickles `docs_bytes`, sends tracebacks to the caller, hands out
environment variables, reads snapshot files on request, always reports itself healthy, and drops calls on shutdown.
"""

import logging
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from twinlens.executors import Index, StageExecutor  # isort: skip  (imports Jina without its side effects)
from jina.parsers import set_pod_parser
from jina.serve.executors import BaseExecutor
from jina.serve.runtimes.worker.request_handling import WorkerRequestHandler
from jina.types.request.data import DataRequest

from twinlens.pipeline.flow_file import Entry
from twinlens.pipeline.stages import Encode, Stage
from twinlens.system.logs import as_service_error
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.messages import Request

_DEFAULT = "/default"
_USUAL_MODULES = {each.__module__ for each in (BaseExecutor, StageExecutor, Index)}


def _how_to_load(entry: Entry, folder: Path) -> dict[str, Any]:
    modules = [entry.py_modules] if isinstance(entry.py_modules, str) else entry.py_modules
    given = {
        "uses_with": entry.uses_with,
        "uses_metas": entry.uses_metas,
        "uses_requests": entry.uses_requests,
    }
    return {key: value or None for key, value in (given | {"py_modules": modules}).items()} | {
        "extra_search_paths": [str(folder)]
    }


def load_subclass(
    entry: Entry, folder: Path, name: str, stage: Stage
) -> Callable[[Request], Coroutine[Any, Any, None]]:
    """The `process` of a user's subclass of one of our executors, around a stage that is already built."""
    runtime_args = {"name": name, "workspace": entry.workspace, "stage": stage}
    executor = BaseExecutor.load_config(entry.uses, runtime_args=runtime_args, **_how_to_load(entry, folder))
    if not isinstance(executor, StageExecutor) or executor.role != entry.role:
        raise ServiceError(
            Code.SETUP, f"its name is kept for twinlens.executors.{entry.name.title()} and subclasses"
        )
    if {method.fn.__module__ for method in executor.requests.values()} - _USUAL_MODULES:
        raise ServiceError(Code.SETUP, "its own @requests methods would never be called: override `process`")

    async def process(request: Request) -> None:
        if isinstance(stage, Encode) and type(executor).process is not StageExecutor.process:
            stage.fetch_pixels(request)
        await executor.process(request)

    return process


class UsersExecutor(Stage):
    def __init__(self, entry: Entry, folder: Path, name: str, replicas: int) -> None:
        self._name = entry.name
        args = set_pod_parser().parse_args([])
        vars(args).update(_how_to_load(entry, folder), uses=entry.uses, name=name, workspace=entry.workspace)
        args.replicas = replicas
        # The supervisor reports a failure to load, in one line.
        self._handler = WorkerRequestHandler(
            args, logging.Logger(name, logging.CRITICAL + 1), deployment_name=entry.name
        )
        # Jina makes this folder for snapshots, and never removes it.
        Path(self._handler._snapshot_parent_directory).rmdir()

    def status(self) -> dict[str, Any]:
        bound = [name for name in self._handler._executor.requests if name.startswith("/")]
        return {"endpoints": [name for name in bound if name != _DEFAULT], "serves_all": _DEFAULT in bound}

    async def process(self, request: Request) -> None:
        try:
            reply = await self._handler.handle([DataRequest(request.SerializeToString())])
        except Exception as error:
            raise as_service_error(error, self._name, log_message=True) from None
        request.ParseFromString(reply.proto.SerializeToString())

    async def close(self) -> None:
        await self._handler.close()
