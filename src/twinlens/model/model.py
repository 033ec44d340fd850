"""A model that is ready in the cache."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from twinlens.model import cache
from twinlens.model.spec import ModelSpec, Precision, Tower


class Reference(NamedTuple):
    """The probes as a tower takes them, and their unit vectors in fp32."""

    inputs: NDArray[Any]
    vectors: NDArray[np.float32]


@dataclass(frozen=True)
class Model:
    spec: ModelSpec
    # The checkpoint's own files.
    source: Path
    # What twinlens built from them.
    folder: Path

    @property
    def tokenizer_path(self) -> Path:
        return self.folder / "tokenizer.json"

    def graph(self, tower: Tower, precision: Precision = "fp32", *, narrow: bool = False) -> Path:
        """The tower's ONNX file, built on first use. `twinlens.model.feed.Feed` makes its inputs.

        `narrow` asks for int8 weights that are safe on processors without VNNI.
        """
        exact = self.folder / f"{tower}.onnx"
        if precision in ("fp32", "bf16"):  # runtimes narrow to bf16 themselves
            return exact

        def build(draft: Path) -> None:
            from twinlens.model.build import convert

            convert(exact, precision, draft)

        name = "narrow.onnx" if narrow and precision == "int8" else f"{precision}.onnx"
        return cache.ensure(self.folder / f"{tower}-{precision}", build) / name

    def reference(self, tower: Tower) -> Reference:
        with np.load(self.folder / f"{tower}.reference.npz") as stored:
            return Reference(stored["inputs"], stored["vectors"])
