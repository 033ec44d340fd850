"""A model that is ready in the cache."""

import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from twinlens.model import cache, hub
from twinlens.model.checkpoint import Checkpoint
from twinlens.model.spec import ModelSpec, Precision, Tower
from twinlens.wire.errors import Code, ServiceError


class Reference(NamedTuple):
    """The probes as a tower takes them, and their unit vectors in fp32."""

    inputs: NDArray[Any]
    vectors: NDArray[np.float32]


@dataclass(frozen=True)
class Model:
    """Works from the cache, whatever becomes of its source, and rebuilds what it finds damaged there."""

    spec: ModelSpec
    # The checkpoint's own files.
    source: Path
    # What twinlens built from them.
    folder: Path

    @property
    def tokenizer_path(self) -> Path:
        return self._checked("tokenizer.json")

    def graph(self, tower: Tower, precision: Precision = "fp32", *, narrow: bool = False) -> Path:
        """The tower's ONNX file, built on first use. `twinlens.model.feed.Feed` makes its inputs.

        `narrow` asks for int8 weights that are safe on processors without VNNI.
        """
        if precision in ("fp32", "bf16"):  # runtimes narrow to bf16 themselves
            return self._checked(f"{tower}.onnx")
        name = "narrow.onnx" if narrow and precision == "int8" else f"{precision}.onnx"
        build = partial(self._convert, tower, precision)
        return cache.ensure(self.folder / f"{tower}-{precision}", build, _same_stem(name)) / name

    def reference(self, tower: Tower) -> Reference:
        with np.load(self._checked(f"{tower}.reference.npz")) as stored:
            return Reference(stored["inputs"], stored["vectors"])

    def checked_source(self) -> Path:
        """`source`, for those who read weights from it, if it still holds this model."""
        checkpoint = Checkpoint(self.spec.name, self.source)
        unchanged = checkpoint.checksums() == cache.recall(self.folder / "source")
        if not unchanged and checkpoint.key() != self.folder.name:
            message = f"{self.source} has changed since it was loaded: restore it, or start twinlens again"
            raise ServiceError(Code.SETUP, message)
        return self.source

    def repair(self) -> None:
        """Read all that the cache holds of this model. Choosing a back end afterwards compiles what is lacking."""
        hub.repair(self.source)
        cache.ensure(self.folder, self._build)
        for entry in (path.parent for path in list(self.folder.glob(f"*/{cache.SIZES}"))):
            if damaged := cache.find_damage(entry):
                with cache.locked(entry, f"{damaged} is damaged, and "):
                    shutil.rmtree(entry)
                    shutil.rmtree(self.folder / "choices", ignore_errors=True)

    def _checked(self, name: str) -> Path:
        return cache.ensure(self.folder, self._build, _same_stem(name)) / name

    def _build(self, draft: Path) -> None:
        Checkpoint(self.spec.name, self.checked_source()).build(draft)

    def _convert(self, tower: Tower, precision: Precision, draft: Path) -> None:
        from twinlens.model.build import convert

        convert(self.graph(tower), precision, draft)


def _same_stem(name: str) -> cache.Wanted:
    """A graph goes with its weights, and a tokenizer with its quick form."""
    return lambda file: Path(file).stem == Path(name).stem
