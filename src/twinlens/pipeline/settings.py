"""Every setting, defined once. Each is a flag, a TWINLENS_* variable and a key under the Flow's `with:`."""

import difflib
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    AnyHttpUrl,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    model_validator,
)

from twinlens.inputs.limits import MAX_PIXELS, MAX_TEXT_CHARS
from twinlens.inputs.spec import Resize
from twinlens.model import Model, load_model
from twinlens.model.immich import read_name
from twinlens.model.spec import TOWERS, Precision, Tower
from twinlens.system.cpus import usable_cpus
from twinlens.wire.errors import Code, ServiceError

MEBIBYTE = 1 << 20
DEFAULT_MODEL = "google/siglip2-base-patch16-224"

_Shape = TypeVar("_Shape", bound=BaseModel)


def from_commas(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return value


def _from_pairs(value: Any) -> Any:
    if isinstance(value, str):
        return dict(pair.partition("=")[::2] for pair in from_commas(value))
    return value


def _default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "twinlens").expanduser()


Names = Annotated[tuple[str, ...], BeforeValidator(from_commas)]
Port = Annotated[int, Field(ge=0, le=65535)]
UserPath = Annotated[Path, AfterValidator(Path.expanduser)]


class Part(BaseModel):
    """The settings that one part of the program needs."""

    model_config = ConfigDict(
        frozen=True, use_attribute_docstrings=True, coerce_numbers_to_str=True, defer_build=True
    )

    @classmethod
    def among(cls, values: Mapping[str, Any]) -> Self:
        """From the values of all parts."""
        return validated(cls, values, "bad setting")


class ModelSettings(Part):
    model: str = DEFAULT_MODEL
    """A hub id, a model name or a local folder. A server takes several, and the first is the default."""
    backend: Annotated[Names, Field(min_length=1)] = ("auto",)
    """One encode replica for each entry, such as openvino:CPU,onnxruntime:cuda:0."""
    precision: Precision | Literal["auto"] = "auto"
    """fp32, bf16, fp16, int8, or auto: the fastest that agrees with fp32."""
    backend_options: Annotated[dict[str, str], BeforeValidator(_from_pairs)] = {}
    """Options of one runtime, as key=value,key=value."""
    towers: Annotated[tuple[Tower, ...], BeforeValidator(from_commas), Field(min_length=1)] = TOWERS
    """image or text alone loads one tower and refuses the other kind."""
    resize: Resize | None = None
    """crop or squash, in place of the model's own way. Changes the fingerprint."""
    language: str | None = None
    """Of the texts, such as de or pt-BR, unless a call says. Only NLLB's models read it. By default, English."""
    threads: PositiveInt | None = None
    """Processors to use. By default, all that affinity and cgroup limits allow."""
    cache_dir: UserPath = Field(default_factory=_default_cache)
    """Where built models are kept. By default, ~/.cache/twinlens."""
    text_cache: Annotated[int, Field(ge=0)] = 4096
    """How many recent texts keep their vectors."""
    idle_timeout: NonNegativeFloat | None = None
    """Seconds without work after which a tower is unloaded until its next call. By default, never."""
    index: SecretStr | None = None
    """Where the search Flow keeps its index: a file, or postgresql://... Prefer the variable for a password."""

    @property
    def usable_threads(self) -> int:
        return self.threads or usable_cpus()

    def load_model(self) -> Model:
        return load_model(self.model, self.cache_dir, resize=self.resize)


class Limits(Part):
    allow_hosts: Names = ()
    """Hosts whose image URLs the server may fetch: host, host:port or *.domain."""
    max_request_bytes: Annotated[ByteSize, Field(gt=0, le=512 * MEBIBYTE)] = ByteSize(128 * MEBIBYTE)
    """The largest request, and the largest fetched image."""
    max_items: PositiveInt = 16_384
    """Documents in a request, nested ones included."""
    max_matches: PositiveInt = 10_000
    """Matches of one query."""
    max_nesting: Annotated[int, Field(ge=1, le=32)] = 8
    """Levels of chunks and matches."""
    max_pixels: PositiveInt = MAX_PIXELS
    """Pixels in an image."""
    max_text_chars: PositiveInt = MAX_TEXT_CHARS
    """Characters in a text. Shorter texts that outrun the model's context are cut."""
    max_items_in_flight: PositiveInt = 4096
    """Documents admitted at once, counted apart for requests with and without images."""
    max_bytes_in_flight: Annotated[ByteSize, Field(gt=0)] = ByteSize(64 * MEBIBYTE)
    """Request bytes admitted at once, counted the same way. By default, at least 8 MiB for each processor."""
    fetch_timeout: PositiveFloat = 10
    """Seconds allowed for fetching one image URL."""
    stall_timeout: Annotated[float, Field(ge=2, le=10_000_000)] = 30
    """Seconds without an answer after which a replica, a decoder or a device is restarted."""


class ServerSettings(Part):
    host: str = "127.0.0.1"
    """The address to listen on. Beyond loopback it needs an API key."""
    port: Port = 51000
    """The gRPC port; 0 takes a free one."""
    http_port: Port = 51001
    """The HTTP port; 0 takes a free one."""
    api_key: SecretStr | None = None
    """The key that clients must send. Prefer the variable: other users can see flags."""
    no_auth: bool = False
    """Listen beyond loopback without a key."""
    tls_cert: UserPath | None = None
    """A PEM certificate chain, for TLS on both ports."""
    tls_key: UserPath | None = None
    """The certificate's PEM private key."""
    gateways: PositiveInt | None = None
    """Gateway processes, which share the ports. By default, as many as the devices can keep busy."""
    restart_wait: PositiveFloat = 60
    """Seconds that a request waits for a stage with no live replica."""
    drain_timeout: PositiveFloat = 25
    """Seconds that accepted requests get to finish after SIGTERM."""
    stage: str | None = None
    """Run one part of the Flow, as on Kubernetes: gateway, or an executor's name."""
    stage_address: str = "twinlens-{stage}:51000"
    """Where a gateway that runs alone finds each stage. Every address of the name is a replica."""

    @model_validator(mode="after")
    def _check_tls_pair(self) -> Self:
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError("tls_cert and tls_key go together")
        return self

    @property
    def key(self) -> str | None:
        return (self.api_key and self.api_key.get_secret_value().strip()) or None


class ImmichSettings(Part):
    immich: bool = False
    """Serve Immich's protocol alone, and load each model when a request names it. The immich Flow sets this."""
    forward: AnyHttpUrl | None = None
    """The URL of Immich's own machine-learning service, which then gets faces and OCR."""
    immich_cache: UserPath = Field(default_factory=Path("~/.cache/immich_ml").expanduser)
    """That service's cache, whose models are used and never changed. By default, ~/.cache/immich_ml."""
    revision: str = "main"
    """The branch of Immich's models: v2 has the newer graphs."""
    preload_image: Names = ()
    """Immich's models whose image tower is loaded at the start, and stays while idle."""
    preload_text: Names = ()
    """The same for text towers."""
    max_towers: PositiveInt = 4
    """Towers of Immich's models in memory at once. A further one takes the place of the longest unused."""
    max_downloads: Annotated[int, Field(ge=0)] = 5
    """How many of Immich's models requests may download into the cache."""

    @model_validator(mode="after")
    def _check_preloaded(self) -> Self:
        if len(self.preloaded) > self.max_towers:
            raise ValueError("more towers are to be preloaded than max_towers allows")
        return self

    @property
    def preloaded(self) -> set[tuple[str, Tower]]:
        names: dict[Tower, Names] = {"image": self.preload_image, "text": self.preload_text}
        return {(read_name(name), tower) for tower in TOWERS for name in names[tower]}


# What a stage may be given.
STAGE_FIELDS = ModelSettings.model_fields | Limits.model_fields
FIELDS = STAGE_FIELDS | ServerSettings.model_fields | ImmichSettings.model_fields


def variable(name: str) -> str:
    return f"TWINLENS_{name.upper()}"


def listed_models(setting: Any) -> list[str]:
    """The names in the `model` setting. A folder's own name may hold a comma."""
    is_one = not isinstance(setting, list) and (os.path.isdir(str(setting)) or "," not in str(setting))  # noqa: PTH112
    return list(dict.fromkeys(map(str, [setting] if is_one else from_commas(setting) or [""])))


def from_variables() -> dict[str, str]:
    return {name: value for name in FIELDS if (value := os.environ.get(variable(name)))}


def validated(shape: type[_Shape], values: Any, what: str) -> _Shape:
    try:
        return shape.model_validate(values)
    except ValidationError as error:
        name = error.errors()[0]["loc"][:1]
        causes = "; ".join(each["msg"] for each in error.errors() if each["loc"][:1] == name)
        raise ServiceError(Code.SETUP, " ".join((what, *map(str, name))) + f": {causes}") from None


def refuse_unknown_keys(given: Iterable[str], known: Collection[str], what: str) -> None:
    for key in given:
        if key not in known:
            near = difflib.get_close_matches(str(key), known, n=1)
            hint = f"did you mean {near[0]!r}?" if near else f"use one of {', '.join(known)}"
            raise ServiceError(Code.SETUP, f"unknown {what} {key!r}: {hint}")
