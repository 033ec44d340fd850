"""Reads a Flow's YAML into its settings and its line of stages."""

import copy
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

import twinlens
from twinlens.pipeline.settings import Settings, refuse_unknown_keys
from twinlens.wire.errors import Code, ServiceError

FLOWS = Path(twinlens.__file__).with_name("flows")
OWN_STAGES = ("split", "preprocess", "encode", "rank")
GATEWAY = "gateway"


class _ExecutorEntry(BaseModel):
    """The keys of Jina's that a line of stages can honour. Jina itself ignores a key that it does not know."""

    model_config = ConfigDict(extra="forbid")

    name: str
    uses: str | dict[str, Any]
    replicas: PositiveInt = 1
    uses_with: dict[str, Any] = {}
    uses_metas: dict[str, Any] = {}
    uses_requests: dict[str, str] = {}
    py_modules: str | list[str] = []
    env: dict[str, str | int] = {}
    workspace: str = ""


@dataclass(frozen=True)
class ReplicaPlan:
    stage: str
    # Jina's arguments for the executor; `name` is such as "encode/rep-1".
    args: Namespace
    # With this replica's own back end and share of the threads.
    settings: Settings


@dataclass(frozen=True)
class Topology:
    settings: Settings
    stages: dict[str, list[ReplicaPlan]]
    # The executors as the YAML has them, and the folder that their files are in.
    entries: list[dict[str, Any]]
    folder: Path

    def sized(self, counts: Mapping[str, int]) -> "Topology":
        """With these numbers of processes, by name, wherever the user has given none."""
        entries = [{"replicas": counts.get(entry["name"], 1)} | entry for entry in self.entries]
        settings = self.settings.model_copy(update={"gateways": self.settings.gateways or counts[GATEWAY]})
        return _lay_out(settings, entries, self.folder)


def load_topology(flow: str | None, flags: Mapping[str, Any]) -> Topology:
    """`flow` is a file, or the name of a Flow that ships with twinlens."""
    path = _find(flow or "cpu")
    try:
        config = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise ServiceError(Code.SETUP, f"cannot read {path}: {' '.join(str(error).split())}") from None
    match config:
        case {"jtype": "Flow", "executors": list(entries)} if isinstance(config.get("with") or {}, dict):
            refuse_unknown_keys(config, ["jtype", "version", "with", "executors"], f"key in {path.name}")
        case _:
            raise ServiceError(
                Code.SETUP, f"{path} is not a Flow: it needs `jtype: Flow` and a list of `executors`"
            )
    settings = Settings.load(flow=config.get("with") or {}, flags=flags)
    _check_executors(entries)

    encode = next(entry for entry in entries if entry["name"] == "encode")
    encode["replicas"] = max(encode.get("replicas", 1), len(settings.backend))
    if settings.stage is not None:
        refuse_unknown_keys({settings.stage: None}, [GATEWAY, *(entry["name"] for entry in entries)], "stage")
    return _lay_out(settings, entries, path.parent)


def _lay_out(settings: Settings, entries: list[Any], folder: Path) -> Topology:
    stages = {name: _plan(name, pods, settings) for name, pods in _jina_pods(entries, folder).items()}
    return Topology(settings, stages, entries, folder)


def _find(flow: str) -> Path:
    shipped = {name: path for path in sorted(FLOWS.glob("*.yml")) for name in (path.stem, path.name)}
    if Path(flow).is_file():
        return Path(flow).absolute()
    if flow in shipped:
        return shipped[flow]
    names = ", ".join(name for name in shipped if "." not in name)
    raise ServiceError(Code.SETUP, f"no Flow file {flow}; those that ship with twinlens are {names}")


def _check_executors(entries: list[Any]) -> None:
    for number, entry in enumerate(entries, 1):
        if isinstance(entry, dict):
            refuse_unknown_keys(entry, list(_ExecutorEntry.model_fields), f"key in executor {number}")
        try:
            _ExecutorEntry.model_validate(entry)
        except ValidationError as error:
            first = error.errors()[0]
            where = "".join(f", {key}" for key in first["loc"][:1])
            raise ServiceError(Code.SETUP, f"executor {number}{where}: {first['msg']}") from None
        name, uses = entry["name"], entry["uses"]
        if not name.isidentifier() or name in (GATEWAY, *(other["name"] for other in entries[: number - 1])):
            raise ServiceError(
                Code.SETUP, f"executor {number} needs a name of its own, in letters, digits and _"
            )
        if isinstance(uses, str) and "://" in uses:
            raise ServiceError(Code.SETUP, f"executor {name} must be a local class or file, not {uses}")
        if name in OWN_STAGES and "uses_with" in entry:
            raise ServiceError(
                Code.SETUP, f"executor {name} takes no uses_with: put settings under the Flow's `with`"
            )
    if tuple(entry["name"] for entry in entries if entry["name"] in OWN_STAGES) != OWN_STAGES:
        raise ServiceError(Code.SETUP, f"a Flow needs executors named {', '.join(OWN_STAGES)}, in that order")


def _jina_pods(entries: list[Any], folder: Path) -> dict[str, list[Namespace]]:
    """Let Jina lay the Flow out. Its own `start` is not used: it asks outside hosts for this machine's address."""
    import twinlens.runtime.quiet_jina  # noqa: F401, I001  (imports Jina without its side effects)
    from jina import Flow, helper

    # The keys have been checked. To look for unknown ones, Jina would spend 0.6 s building its whole command line.
    helper.warn_unknown_args = lambda unknown_args: None
    config = {"jtype": "Flow", "executors": copy.deepcopy(entries)}
    flow = Flow.load_config(config, extra_search_paths=[str(folder)])
    return {name: copy.deepcopy(deployment.pod_args["pods"][0]) for name, deployment in flow}


def _plan(stage: str, pods: list[Namespace], settings: Settings) -> list[ReplicaPlan]:
    if settings.stage:
        # Kubernetes makes the replicas, and gives each its own processors.
        pods = pods[:1]
    backends = [settings.backend[index % len(settings.backend)] for index in range(len(pods))]
    sharers = sum(map(_runs_on_cpu, backends)) if stage == "encode" else len(pods)
    each, spare = divmod(settings.usable_threads, max(1, sharers))
    plans = []
    for pod, backend in zip(pods, backends, strict=True):
        extra = spare > 0 and (stage != "encode" or _runs_on_cpu(backend))
        spare -= extra
        own = settings.model_copy(update={"backend": (backend,), "threads": max(1, each + extra)})
        plans.append(ReplicaPlan(stage, pod, own))
    return plans


def _runs_on_cpu(backend: str) -> bool:
    runtime, _, device = backend.lower().partition(":")
    return device.startswith("cpu") or (not device and runtime not in ("armnn", "rknn"))
