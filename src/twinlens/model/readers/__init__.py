"""The folder layouts that twinlens can serve. A new one is a module here and a row in `LAYOUTS`."""

import importlib
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, cast

from twinlens.model.spec import ModelSpec, Tower
from twinlens.wire.errors import Code, ServiceError

if TYPE_CHECKING:
    from twinlens.model.graph import Graph


class Reader(Protocol):
    """What each layout's module defines."""

    def read_spec(self, folder: Path) -> ModelSpec:
        """The loader fills in the name and the fingerprint."""

    def read_tokenizer(self, folder: Path) -> bytes:
        """The content of a tokenizer.json."""

    def read_graph(self, folder: Path, tower: Tower, spec: ModelSpec) -> "Graph":
        """The tower in fp32, with one output [batch, dimensions] and one input.

        That is `pixels`, uint8 [batch, size, size, 3], or `ids`, int32 [batch, length]. The batch may be
        fixed. The length is the context length, or free if the text is trimmable.
        """


@dataclass(frozen=True)
class Layout:
    # In this package. Only open_clip can build its own towers, so that one is in `libraries`.
    module: str
    # Patterns of paths in the folder. Together they name all that is downloaded and fingerprinted.
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()

    @property
    def reader(self) -> Reader:
        return cast(Reader, importlib.import_module(f"{__name__}.{self.module}"))

    def select(self, files: Collection[str]) -> list[str]:
        def among(patterns: tuple[str, ...]) -> set[str]:
            return {file for file in files if any(fnmatchcase(file, pattern) for pattern in patterns)}

        return sorted(among(self.required + self.optional) - among(self.ignored))

    def missing(self, files: Collection[str]) -> list[str]:
        return [pattern for pattern in self.required if not any(fnmatchcase(f, pattern) for f in files)]


# The weights of a large graph lie loose beside it, under any names.
_TOWER_FILES = ("visual/*", "textual/*")
# What is compiled for one runtime or another. Only that runtime's back end downloads it.
_COMPILED = ("*.armnn", "*.tflite", "*/*/*")

LAYOUTS = (
    Layout(
        "huggingface",
        required=("config.json", "model*.safetensors", "p*rocessor_config.json", "tokenizer.json"),
        optional=("tokenizer_config.json",),
    ),
    Layout("exported", required=("twinlens.json",), optional=_TOWER_FILES, ignored=_COMPILED),
    Layout(
        "immich",
        required=(
            "config.json",
            "visual/model.onnx",
            "visual/preprocess_cfg.json",
            "textual/model.onnx",
            "textual/tokenizer.json",
            "textual/tokenizer_config.json",
        ),
        optional=_TOWER_FILES,
        ignored=_COMPILED,
    ),
    Layout(
        "clip_as_service", required=("visual.onnx", "textual.onnx"), optional=("*",), ignored=("*/*", ".*")
    ),
    *(
        Layout("open_clip", required=("open_clip_config.json", weights), optional=("*token*.json",))
        for weights in ("open_clip*model.safetensors", "open_clip_pytorch_model.bin")
    ),
    # Last, so that a repository with other weights too is read from those, and keeps its fingerprint.
    Layout(
        "huggingface",
        required=("config.json", "pytorch_model*.bin", "p*rocessor_config.json", "tokenizer.json"),
        optional=("tokenizer_config.json",),
    ),
)


def find_layout(name: str, files: Collection[str]) -> Layout:
    nearest = min(LAYOUTS, key=lambda layout: len(layout.missing(files)) / len(layout.required))
    if missing := nearest.missing(files):
        message = f"{name} is not a model that twinlens can serve: it lacks {', '.join(missing)}"
        if any(file.endswith((".bin", ".pt", ".safetensors")) for file in files):
            message += "; `twinlens export` reads more kinds of checkpoint"
        raise ServiceError(Code.SETUP, message)
    return nearest
