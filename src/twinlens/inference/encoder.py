"""Pixels and token ids to unit vectors, on one device."""

import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from twinlens.backends import Backend, BackendSpec, Placement, load_runtime
from twinlens.backends.graphs import compiled_folder
from twinlens.model import Model
from twinlens.model.failure import as_setup_error
from twinlens.model.feed import text_lengths
from twinlens.model.spec import TOWERS, Precision, Tower
from twinlens.system.allocator import release_free_memory
from twinlens.wire.errors import Code, ServiceError

log = logging.getLogger(__name__)

# No vector that is served may lie further than this cosine from fp32.
LEAST_SERVED_COSINE = 0.99
_LENGTH_CLASSES = (16, 32)


@dataclass(frozen=True)
class Choice:
    """A back end, and each tower's precision on it."""

    backend: BackendSpec
    precisions: Mapping[Tower, Precision]
    # Which of the runtime's ways to run that precision.
    variants: Mapping[Tower, str] = field(default_factory=dict)
    # For the start-up report: why each GPU or NPU of this machine that `auto` tried is not used.
    passed_over: tuple[str, ...] = ()
    # Set where a board's GPU or NPU takes one tower, and the other runs elsewhere. `backend` then has the images.
    text_backend: BackendSpec | None = None

    def backend_of(self, tower: Tower) -> BackendSpec:
        return self.text_backend if tower == "text" and self.text_backend else self.backend


def describe_towers(descriptions: Mapping[Tower, str]) -> str:
    if len(distinct := set(descriptions.values())) == 1:
        return distinct.pop()
    return ", ".join(f"{description} for {tower}s" for tower, description in descriptions.items())


class Encoder:
    """Safe to call from many threads. No item's vector depends on the others in its batch."""

    def __init__(self, model: Model, backends: Mapping[Tower, Backend]) -> None:
        self._model = model
        self._backends = dict(backends)

    @classmethod
    def open(
        cls,
        model: Model,
        choice: Choice,
        *,
        threads: int,
        towers: tuple[Tower, ...] = TOWERS,
        options: Mapping[str, str] | None = None,
        trial: bool = False,
    ) -> Self:
        """Open the towers, warm them up, and refuse to go on unless they give the reference vectors."""
        with model.using_graphs() as model, ExitStack() as opened:
            encoder = cls(model, {})
            opened.callback(encoder.close)
            for tower in towers:
                spec, variant = choice.backend_of(tower), choice.variants.get(tower, "")
                placement = Placement(spec, choice.precisions[tower], threads, options or {}, trial, variant)
                with as_setup_error(f"{spec} cannot run {model.spec.name}"):
                    load_runtime(spec.runtime).check(spec)
                    encoder._open(tower, placement)
            opened.pop_all()
        return encoder

    @property
    def description(self) -> str:
        return describe_towers({tower: backend.description for tower, backend in self._backends.items()})

    @property
    def concurrency(self) -> int:
        """How many calls of `encode`, over both towers, are worth running at once."""
        return max(backend.concurrency for backend in self._backends.values())

    def batch_size(self, tower: Tower) -> int:
        """The batch that gives the most throughput. Larger ones are cut."""
        return self._backend(tower).batch_sizes[-1]

    def encode(self, tower: Tower, batch: NDArray[Any], *, alone: bool = False) -> NDArray[np.float32]:
        """Turn uint8 [n, size, size, 3] pixels or int32 [n, context_length] ids into [n, dimensions].

        `alone` says that nothing as urgent is waiting, so the call may take the whole device.
        """
        backend = self._backend(tower)
        vectors = np.empty((len(batch), self._model.spec.dimensions), np.float32)
        for piece in self._pieces(tower, batch):
            size = next(size for size in backend.batch_sizes if size >= len(piece))
            vectors[piece] = backend.run(batch[np.resize(piece, size)], alone=alone)[: len(piece)]

        norms = np.linalg.norm(vectors, axis=1, keepdims=True)
        if not (np.isfinite(norms) & (norms > 0)).all():
            raise ServiceError(
                Code.UNAVAILABLE, f"{backend.description} gave a vector that is zero or not finite"
            )
        return vectors / norms

    def verify(self, tower: Tower, *, largest: bool = True) -> None:
        """Raise unless a lone call and a call on a busy device, which may take different paths, are right."""
        backend, (inputs, expected) = self._backend(tower), self._model.reference(tower)
        sizes = backend.batch_sizes
        for size, alone in ((sizes[-1] if largest else sizes[0], False), (sizes[0], True)):
            items = (alone + np.arange(size)) % len(inputs)
            vectors = backend.run(inputs[items], alone=alone)
            with np.errstate(all="ignore"):
                cosine = np.min(np.vecdot(vectors, expected[items]) / np.linalg.norm(vectors, axis=1))
            if not cosine >= LEAST_SERVED_COSINE:
                raise ServiceError(
                    Code.SETUP,
                    f"{backend.description} disagrees with the model's reference {tower} vectors "
                    f"(cosine {cosine:.4f} in a batch of {size}); choose another precision or back end",
                )

    def close(self) -> None:
        while self._backends:
            self._backends.popitem()[1].close()
        release_free_memory()

    def _open(self, tower: Tower, placement: Placement, *, again: bool = True) -> None:
        try:
            self._backends[tower] = load_runtime(placement.spec.runtime).open_backend(
                self._model, tower, placement
            )
            # On the processor the largest batch would slow every start, so `choose` tries it, once.
            self.verify(tower, largest=not placement.spec.shares_processor)
        except Exception:
            # What was compiled may be damaged, or meant for another driver.
            if not (again and (folder := compiled_folder(self._model, tower, placement)).is_dir()):
                raise
            log.warning("The compiled tower in %s does not work: compiling it again", folder)
            if failed := self._backends.pop(tower, None):
                failed.close()
            shutil.rmtree(folder, ignore_errors=True)
            self._open(tower, replace(placement, trial=placement.trial or folder.exists()), again=False)

    def _backend(self, tower: Tower) -> Backend:
        if tower not in self._backends:
            raise ServiceError(Code.INVALID, f"the {tower} tower is not loaded")
        return self._backends[tower]

    def _pieces(self, tower: Tower, batch: NDArray[Any]) -> Iterator[NDArray[np.intp]]:
        """The items of each call. A call runs as far as its longest text, so like lengths go together."""
        text, largest = self._model.spec.text, self.batch_size(tower)
        groups = [np.arange(len(batch))]
        if tower == "text" and text.trimmable:
            lengths = text_lengths(batch, text)
            order = np.argsort(lengths, kind="stable")
            groups = np.split(order, np.searchsorted(lengths[order], _LENGTH_CLASSES, side="right"))
        for group in groups:
            for start in range(0, len(group), largest):
                yield group[start : start + largest]
