"""A model that is ready in the cache."""

import fcntl
import logging
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from twinlens.model import cache, hub
from twinlens.model.checkpoint import Checkpoint
from twinlens.model.spec import TOWERS, ModelSpec, Precision, Tower
from twinlens.wire.errors import Code, ServiceError

log = logging.getLogger(__name__)

_NARROWER: list[tuple[Tower, Precision]] = [(t, p) for t in TOWERS for p in ("fp16", "int8")]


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
    # Where graphs go that a read-only cache lacks. See `using_graphs`.
    scratch: Path | None = None
    # The one tower that is built there, if not both are.
    only: Tower | None = None

    @property
    def tokenizer_path(self) -> Path:
        return self._checked("tokenizer.json")

    def graph(self, tower: Tower, precision: Precision = "fp32", *, narrow: bool = False) -> Path:
        """The tower's ONNX file, built on first use. `twinlens.model.feed.Feed` makes its inputs.

        `narrow` asks for int8 weights that are safe on processors without VNNI.
        """
        if self.scratch:
            if not (folder := self.scratch / self.folder.name).exists():
                log.warning("%s is read-only and lacks this back end: building in %s", self.folder, folder)
            return replace(self, folder=folder, scratch=None).graph(tower, precision, narrow=narrow)
        if precision in ("fp32", "bf16"):  # runtimes narrow to bf16 themselves
            return self._checked(f"{tower}.onnx")
        name = "narrow.onnx" if narrow and precision == "int8" else f"{precision}.onnx"
        build = partial(self._convert, tower, precision)
        return cache.ensure(self.folder / f"{tower}-{precision}", build, _same_stem(name)) / name

    @contextmanager
    def using_graphs(self) -> Iterator[Self]:
        """Graphs stay while any process is in here. The last to leave drops those that a download can give again."""
        if (
            self.scratch
            or (self.folder.parents[1] / cache.KEEP_GRAPHS).exists()
            or not hub.is_download(self.source)
        ):
            yield self
        elif cache.is_writable(self.folder):
            with (self.folder / "graphs.lock").open("a+") as users:
                fcntl.flock(users, fcntl.LOCK_SH)
                yield self
                with suppress(BlockingIOError):
                    fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    for tower in TOWERS:
                        self._weights(tower).unlink(missing_ok=True)
                    for tower, precision in _NARROWER:
                        shutil.rmtree(self.folder / f"{tower}-{precision}", ignore_errors=True)
        elif all(self._weights(tower).exists() for tower in TOWERS):
            yield self
        else:
            # Made only if a graph is asked for, since there may be no writable folder at all.
            scratch = Path(os.environ.get("TMPDIR") or "/tmp", f"twinlens-{secrets.token_hex(8)}")
            try:
                yield replace(self, scratch=scratch)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)

    def reference(self, tower: Tower) -> Reference:
        with np.load(self._checked(f"{tower}.reference.npz")) as stored:
            return Reference(stored["inputs"], stored["vectors"])

    def checked_source(self) -> Path:
        """`source`, for those who read weights from it, if it still holds this model."""
        checkpoint = Checkpoint(self.spec.name, self.source)
        unchanged = checkpoint.checksums() == cache.recall(self.folder / "source")
        if not unchanged and checkpoint.key() != self.folder.stem:
            message = f"{self.source} has changed since it was loaded: restore it, or start twinlens again"
            raise ServiceError(Code.SETUP, message)
        return self.source

    def repair(self) -> None:
        """Read all that the cache holds of this model. Choosing a back end afterwards compiles what is lacking."""
        hub.repair(self.source)
        dropped = {self._weights(tower).name for tower in TOWERS if not self._weights(tower).exists()}
        cache.ensure(self.folder, self._build, lambda name: name not in dropped)
        for entry in (path.parent for path in list(self.folder.glob(f"*/{cache.SIZES}"))):
            if damaged := cache.find_damage(entry):
                with cache.locked(entry, f"{damaged} is damaged, and "):
                    shutil.rmtree(entry)
                    shutil.rmtree(self.folder / "choices", ignore_errors=True)
                for tower, precision in _NARROWER:
                    if entry.name == f"{tower}-{precision}":
                        self.graph(tower, precision)

    def _weights(self, tower: Tower) -> Path:
        return self.folder / f"{tower}{cache.WEIGHTS}"

    def _checked(self, name: str) -> Path:
        return cache.ensure(self.folder, self._build, _same_stem(name)) / name

    def _build(self, draft: Path) -> None:
        Checkpoint(self.spec.name, self.checked_source()).build(draft, self.only)

    def _convert(self, tower: Tower, precision: Precision, draft: Path) -> None:
        from twinlens.model.build import convert

        convert(self.graph(tower), precision, draft)


def _same_stem(name: str) -> cache.Wanted:
    """A graph goes with its weights, and a tokenizer with its quick form."""
    return lambda file: Path(file).stem == Path(name).stem
