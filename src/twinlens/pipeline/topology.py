"""A Flow as data: its models, its stages in order, and each replica's settings."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twinlens.backends import AUTOMATIC, parse_backend
from twinlens.pipeline.flow_file import GATEWAY, ROLES, Entry, Role, find_flow, read_flow
from twinlens.pipeline.immich_settings import settle_for_immich
from twinlens.pipeline.settings import (
    DEFAULT_MODEL,
    MEBIBYTE,
    STAGE_FIELDS,
    ImmichSettings,
    Limits,
    ModelSettings,
    ServerSettings,
    from_variables,
    listed_models,
    refuse_unknown_keys,
    variable,
)
from twinlens.wire.errors import Code, ServiceError

# Each model has stages of its own in these roles. The models share all others.
MODEL_ROLES = ("preprocess", "encode")
# Settings that may differ between one model's executors, and the roles that they mean something to.
_OWN_SETTINGS = {
    "backend": ["encode"],
    "precision": ["encode"],
    "backend_options": ["encode"],
    "threads": ["preprocess", "encode"],
    "index": ["index"],
}


@dataclass(frozen=True)
class Deployment:
    """One executor of the Flow, for one model if its role is a model's own."""

    name: str
    entry: Entry
    settings: ModelSettings

    @property
    def role(self) -> Role | None:
        return self.entry.role

    @property
    def model(self) -> str | None:
        return self.settings.model if self.role in (*MODEL_ROLES, "index") else None

    def replicas(self, usual: int = 1) -> list[ModelSettings]:
        """Each one's settings. `usual` is their number where the YAML gives none."""
        count = self.entry.replicas or usual
        if self.role == "encode":
            count = max(count, len(self.settings.backend))
        return share_out(self.settings, count, self.role)


@dataclass(frozen=True)
class Topology:
    server: ServerSettings
    limits: Limits
    # By name. The first is the default.
    models: dict[str, ModelSettings]
    # In the Flow's order.
    deployments: list[Deployment]
    # Where the executors' files are.
    folder: Path
    # With these, the model's own deployments are only the pattern for those that requests start.
    immich: ImmichSettings | None = None

    @property
    def standing(self) -> list[Deployment]:
        """Those that run from the start."""
        return [each for each in self.deployments if not (self.immich and each.model)]

    def shares_memory(self, model: str) -> bool:
        """Whether the model's images pass only through stages that run here and can take them by reference."""
        deployments = [each.entry for stage in self.stages_of(model) for each in stage]
        roles = [each.role for each in deployments]
        between = deployments[roles.index("preprocess") : roles.index("rank")]
        # A user's executor, or a subclass of Preprocess, may want to read the files.
        is_plain = all(not each.external and (each.own_class or each.role == "encode") for each in between)
        return is_plain and not self.server.stage and roles[roles.index("preprocess") - 1] == "split"

    def stages_of(self, model: str) -> list[list[Deployment]]:
        """What a request for this model passes. Deployments in one role share the work of one stage."""
        own = (each for each in self.deployments if each.model in (None, model))
        return [list(group) for _, group in itertools.groupby(own, lambda each: each.role or id(each))]


def load_topology(flow: str | None, flags: Mapping[str, Any]) -> Topology:
    """Flags win over variables, variables over an executor's own settings, and those over the Flow's `with`."""
    path = find_flow(flow)
    shared, entries = read_flow(path)
    order = [role or "" for role, _ in itertools.groupby(entry.role for entry in entries)]
    if tuple(filter(None, order)) not in (ROLES, (*ROLES, "index")):
        raise ServiceError(
            Code.SETUP, f"a Flow needs executors named {', '.join(ROLES)}, in that order, before any Index"
        )
    if "index" in (*shared, *flags) and "index" not in order:
        raise ServiceError(Code.SETUP, "this Flow has no index: use `twinlens serve search`")
    own = {entry.name: _settings_of(entry) for entry in entries}
    overrides = from_variables() | dict(flags)
    immich, overrides = settle_for_immich(shared, overrides)
    names = _model_names((shared | overrides).get("model"), entries, own)

    def models_of(entry: Entry) -> list[str]:
        if entry.role in MODEL_ROLES:
            return _models_of(entry, names, entries, own)
        return [own[entry.name]["model"]] if "model" in own[entry.name] else names

    def settings(model: str, entry: Entry | None = None) -> ModelSettings:
        concerned = (own[each.name] for each in entries if model in models_of(each))
        agreed = _agreed(concerned, ModelSettings.model_fields.keys() - _OWN_SETTINGS.keys())
        return ModelSettings.among(
            shared | agreed | (own[entry.name] if entry else {}) | overrides | {"model": model}
        )

    deployments = []
    for entry in entries:
        models = models_of(entry)[: None if entry.role in MODEL_ROLES else 1]
        for model in models:
            name = entry.name if model == models[0] else f"{entry.name}_{names.index(model) + 1}"
            deployments.append(Deployment(name, entry, settings(model, entry)))
    # Enough large photos for every decoder.
    room = {"max_bytes_in_flight": 8 * MEBIBYTE * max(8, settings(names[0]).usable_threads)}
    limits = Limits.among(room | shared | _agreed(own.values(), Limits.model_fields) | overrides)
    server = ServerSettings.among(shared | overrides)
    topology = Topology(
        server, limits, {name: settings(name) for name in names}, deployments, path.parent, immich
    )
    _check(topology)
    return topology


def share_out(settings: ModelSettings, count: int, role: Role | None) -> list[ModelSettings]:
    """Give each replica one back end, and divide the threads among those that use the processor."""
    backends = [settings.backend[index % len(settings.backend)] for index in range(count)]
    on_processor = [
        role != "encode" or name in AUTOMATIC or parse_backend(name).shares_processor for name in backends
    ]
    each, spare = divmod(settings.usable_threads, max(1, sum(on_processor)))
    return [
        settings.model_copy(
            update={"backend": (name,), "threads": max(1, each + (shares and place <= spare))}
        )
        for name, shares, place in zip(
            backends, on_processor, itertools.accumulate(on_processor), strict=True
        )
    ]


def _settings_of(entry: Entry) -> dict[str, Any]:
    """What the YAML tells one of our executors, as arguments or as variables."""
    if not entry.role:
        return {}
    names = {variable(name): name for name in STAGE_FIELDS}
    variables = {key: value for key, value in entry.env.items() if key.startswith(variable(""))}
    refuse_unknown_keys(variables, names, f"variable of executor {entry.name}")
    # A subclass may have arguments of its own.
    if entry.own_class:
        refuse_unknown_keys(entry.arguments, STAGE_FIELDS, f"setting of executor {entry.name}")
    given = {names[key]: value for key, value in variables.items()}
    given |= {key: value for key, value in entry.arguments.items() if key in STAGE_FIELDS}
    for key in given.keys() & _OWN_SETTINGS:
        if entry.role not in _OWN_SETTINGS[key] or entry.external:
            raise ServiceError(Code.SETUP, f"{key} would have no effect on executor {entry.name}")
    if not isinstance(given.get("model", ""), str):
        raise ServiceError(
            Code.SETUP, f"executor {entry.name} takes one model: list several under the Flow's `with`"
        )
    return given


def _agreed(given: Iterable[dict[str, Any]], keys: Iterable[str]) -> dict[str, Any]:
    """A setting that several stages must share may be given to any of them."""
    agreed: dict[str, Any] = {}
    for settings, key in itertools.product(given, keys):
        if key in settings and agreed.setdefault(key, settings[key]) != settings[key]:
            raise ServiceError(
                Code.SETUP, f"two executors disagree on {key}, which must be the same for both"
            )
    return agreed


def _model_names(listed: Any, entries: list[Entry], own: dict[str, dict[str, Any]]) -> list[str]:
    """Those of the `model` setting or, without it, those that the executors name."""
    named = {entry.name: own[entry.name]["model"] for entry in entries if "model" in own[entry.name]}
    if listed is None:
        first, *others = (entry.name for entry in entries if entry.role == "encode")
        default = named.get(first) or next(
            (named[name] for name in named if name not in others), DEFAULT_MODEL
        )
        return list(dict.fromkeys([default, *named.values()]))
    names = listed_models(listed)
    for executor, model in named.items():
        if model not in names:
            raise ServiceError(
                Code.SETUP, f"executor {executor} is for {model}, which the model setting does not list"
            )
    return names


def _models_of(
    entry: Entry, names: list[str], entries: list[Entry], own: dict[str, dict[str, Any]]
) -> list[str]:
    """An executor that names no model serves those that have no executor of their own, or else the default."""
    if "model" in own[entry.name]:
        return [own[entry.name]["model"]]
    taken = [own[other.name].get("model") for other in entries if other.role == entry.role]
    return [name for name in names if name not in taken] or names[:1]


def _check(topology: Topology) -> None:
    names = [each.name for each in topology.deployments]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ServiceError(
            Code.SETUP, f"rename executor {repeated[0]}: a further model's stage has that name"
        )
    for model, role in itertools.product(topology.models, MODEL_ROLES):
        if not any(each.model == model and each.role == role for each in topology.deployments):
            raise ServiceError(Code.SETUP, f"no {role} executor is for {model}")
    indexed = [each.model for each in topology.deployments if each.role == "index"]
    if len(set(indexed)) < len(indexed):
        raise ServiceError(Code.SETUP, "a model has one Index executor: for more processes, give it replicas")
    if topology.server.stage is not None:
        refuse_unknown_keys([topology.server.stage], [GATEWAY, *names], "stage")
    for each in topology.deployments:
        if each.name == topology.server.stage and each.role == "encode" and len({*each.settings.backend}) > 1:
            raise ServiceError(Code.SETUP, "a stage that runs alone takes one back end: start one for each")
