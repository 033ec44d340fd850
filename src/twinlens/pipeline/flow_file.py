"""Reads a Flow's YAML, with Jina's templates resolved. Jina ignores a key that it does not know, and this does not."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, PositiveInt, model_validator

import twinlens
from twinlens.pipeline.settings import FIELDS, Names, Port, refuse_unknown_keys, validated
from twinlens.wire.errors import Code, ServiceError

FLOWS = Path(twinlens.__file__).with_name("flows")
GATEWAY = "gateway"
Role = Literal["split", "preprocess", "encode", "rank", "index"]
# Those that every Flow has. An index may follow.
ROLES: tuple[Role, ...] = get_args(Role)[:-1]

_OURS = "twinlens.executors"
# ${{ ENV.NAME }} and the like, and the older ${NAME} and $NAME. The last is left alone inside a word.
_TEMPLATE = re.compile(r"\$\{\{\s*(.*?)\s*\}\}|\$\{(\w+)\}|(?<![\w$])\$([A-Za-z_]\w*)")


class Entry(BaseModel):
    """One of the `executors`: those of Jina's keys that a line of stages can honour."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    name: str
    uses: str | dict[str, Any] = ""
    replicas: PositiveInt | None = None
    uses_with: dict[str, Any] = {}
    uses_metas: dict[str, Any] = {}
    uses_requests: dict[str, str] = {}
    py_modules: str | list[str] = []
    env: dict[str, Annotated[str, BeforeValidator(str)]] = {}
    workspace: str | None = None
    external: bool = False
    host: Names = ()
    port: Port | list[Port] = []
    # What `uses` says, itself or in its file.
    _config: dict[str, Any] = {}

    @model_validator(mode="after")
    def _check_place(self) -> Self:
        if not self.external == bool(self.host) == (self.port != []):
            raise ValueError("external, host and port go together")
        if self.external and (ignored := self.model_fields_set & {"replicas", "env", "workspace"}):
            raise ValueError(f"an external executor is started elsewhere, so it takes no {min(ignored)}")
        if not self.uses and not self.external:
            raise ValueError("it needs `uses`")
        if isinstance(self.uses, str) and "://" in self.uses:
            raise ValueError(f"it must be a local class or file, not {self.uses}")
        if len({1, len(self.host), len(_listed(self.port))} - {0}) > 2:
            raise ValueError("host and port have different lengths")
        return self

    @property
    def class_name(self) -> str:
        return str(self._config.get("jtype", self.uses))

    @property
    def own_class(self) -> Role | None:
        """Which of twinlens's executors it uses, if it uses one unchanged."""
        module, _, name = self.class_name.rpartition(".")
        places = [vars(self), self.uses_metas, self._config, self._config.get("metas") or {}]
        modules = [each for place in places for each in _listed(place.get("py_modules") or [])]
        is_ours = module.startswith(_OURS) or (not module and all(each == _OURS for each in modules))
        return next((role for role in get_args(Role) if is_ours and name == role.title()), None)

    @property
    def role(self) -> Role | None:
        """None for a user's own executor. A subclass of one in `ROLES` is known by its name."""
        return self.own_class or next((role for role in ROLES if role == self.name), None)

    @property
    def arguments(self) -> dict[str, Any]:
        return (self._config.get("with") or {}) | self.uses_with

    @property
    def addresses(self) -> list[tuple[str, int]]:
        hosts, ports = self.host, _listed(self.port)
        count = max(len(hosts), len(ports))
        return [(hosts[index % len(hosts)], ports[index % len(ports)]) for index in range(count)]


def find_flow(flow: str | None) -> Path:
    """`flow` is a file, or the name of a Flow that ships with twinlens."""
    if flow and Path(flow).is_file():
        return Path(flow).absolute()
    shipped = {path.stem: path for path in sorted(FLOWS.glob("*.yml"))}
    if path := shipped.get((flow or "default").removesuffix(".yml")):
        return path
    raise ServiceError(
        Code.SETUP, f"no Flow file {flow}; those that ship with twinlens are {', '.join(shipped)}"
    )


def read_flow(path: Path) -> tuple[dict[str, Any], list[Entry]]:
    """Its settings and its executors. A Flow that lists none has those of the default Flow."""
    match config := _read_yaml(path):
        case {"jtype": "Flow"} if isinstance(settings := config.get("with") or {}, dict):
            refuse_unknown_keys(config, ["jtype", "version", "with", "executors"], f"key in {path.name}")
            refuse_unknown_keys(settings, FIELDS, "setting")
        case _:
            raise ServiceError(
                Code.SETUP, f"{path} is not a Flow: it needs `jtype: Flow`, and keys under `with`"
            )
    if "executors" not in config:
        return settings, read_flow(find_flow(None))[1]

    entries: list[Entry] = []
    for number, given in enumerate(_listed(config["executors"]), 1):
        refuse_unknown_keys(
            given if isinstance(given, dict) else (), Entry.model_fields, f"key in executor {number}"
        )
        entry = validated(Entry, given, f"executor {number},")
        if not entry.name.isidentifier() or entry.name in (GATEWAY, *(other.name for other in entries)):
            raise ServiceError(
                Code.SETUP, f"executor {number} needs a name of its own, in letters, digits and _"
            )
        _read_uses(entry, path.parent)
        if entry.role and entry.uses_requests:
            raise ServiceError(
                Code.SETUP, f"executor {entry.name} serves every endpoint, so it takes no uses_requests"
            )
        if entry.own_class and (ignored := entry.model_fields_set & {"workspace", "uses_metas"}):
            raise ServiceError(Code.SETUP, f"{min(ignored)} would have no effect on executor {entry.name}")
        entries.append(entry)
    return settings, entries


def _read_uses(entry: Entry, folder: Path) -> None:
    """Jina loads it later. It is read here for its mistakes, and for what it says to one of our executors."""
    config = entry.uses
    if isinstance(config, str):
        if not config.endswith((".yml", ".yaml")):
            return
        # Jina looks in the working folder first.
        file = Path(config) if Path(config).is_file() else folder / config
        config = _read_yaml(file, os.environ | entry.env)
    match config:
        case {"jtype": _} if all(isinstance(config.get(key) or {}, dict) for key in ("with", "metas")):
            entry._config = config
        case _:
            raise ServiceError(
                Code.SETUP, f"the `uses` of {entry.name} needs a `jtype`, and keys under `with`"
            )
    # A user's file may also describe itself to Jina's Hub.
    if entry.role or config is entry.uses:
        known = [
            "jtype",
            "with",
            "py_modules",
            "metas",
            *([] if entry.role else ["requests", "dynamic_batching"]),
        ]
        refuse_unknown_keys(config, known, f"key in the `uses` of {entry.name}")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = node.value if isinstance(node, yaml.MappingNode) else []
        keys = [key.value for key, _ in mapping]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(
                f"the key {repeated[0]!r} is given twice, from line {node.start_mark.line + 1}"
            )
        for key, value in mapping:
            # As numbers, 0123 would become 83, and 1.10 would lose its last digit.
            if key.value == "api_key" and value.tag.endswith((":int", ":float")):
                value.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_mapping(node, deep)


# !Name is Jina's older way to write `jtype: Name`.
_Loader.add_multi_constructor(
    "!",
    lambda loader, name, node: {"jtype": name} | (loader.construct_mapping(node, True) if node.value else {}),
)


def _read_yaml(path: Path, variables: Mapping[str, str] = os.environ) -> Any:
    try:
        root = yaml.load(path.read_bytes(), _Loader)
        return _resolved(root, root, root, variables)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise ServiceError(Code.SETUP, f"cannot read {path}: {' '.join(str(error).split())}") from None
    except RecursionError:
        raise ServiceError(Code.SETUP, f"cannot read {path}: something in it refers to itself") from None


def _resolved(value: Any, parent: Any, root: Any, variables: Mapping[str, str]) -> Any:
    def look_up(found: re.Match[str]) -> Any:
        scope, *steps = re.findall(r"[^.\[\]]+", found[1] or f"ENV.{found[2] or found[3] or ''}") or [""]
        scopes = {"ENV": variables, "env": variables, "root": root, "this": parent}
        try:
            holder, target = None, scopes[scope]
            for step in steps or [""]:
                holder, target = target, target[int(step) if isinstance(target, list) else step]
        except (LookupError, TypeError, ValueError):
            cause = "is not set" if scope.lower() == "env" else "is not ENV.NAME, nor a key of root or this"
            raise yaml.YAMLError(f"{found[0]} {cause}") from None
        return target if holder is variables else _resolved(target, holder, root, variables)

    match value:
        case dict():
            return {key: _resolved(each, value, root, variables) for key, each in value.items()}
        case list():
            return [_resolved(each, parent, root, variables) for each in value]
        case str() if (whole := _TEMPLATE.match(value)) and whole[0] == value:
            return look_up(whole)
        case str():
            return _TEMPLATE.sub(lambda found: str(look_up(found)), value)
    return value
