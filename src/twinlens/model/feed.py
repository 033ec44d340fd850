"""Turns a batch of pixels or token ids into the inputs of a built graph."""

import mmap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinlens.inputs.spec import TextSpec

TOKEN_TABLE = "tokens.npy"


def text_lengths(ids: NDArray[Any], text: TextSpec) -> NDArray[np.intp]:
    """The positions that each trimmable text needs. One pad is counted, as it may be the end token."""
    trailing = np.argmax(ids[:, ::-1] != text.pad_id, axis=1)
    return np.minimum(ids.shape[1] - trailing + 1, ids.shape[1])


class Feed:
    """`shapes` are the graph's inputs by name, with anything but an int for a free dimension."""

    def __init__(self, folder: Path, text: TextSpec, shapes: Mapping[str, Sequence[object]]) -> None:
        batch, length, *_ = next(iter(shapes.values()))
        self.fixed_batch = batch if isinstance(batch, int) else None
        self.trims = text.trimmable and "pixels" not in shapes and not isinstance(length, int)
        self._names = tuple(shapes)
        self._text = text
        self._table = _TokenTable(folder / TOKEN_TABLE) if "embeddings" in shapes else None

    def __call__(self, batch: NDArray[Any]) -> dict[str, NDArray[Any]]:
        if self.trims:
            batch = batch[:, : text_lengths(batch, self._text).max()]
        inputs = dict.fromkeys(self._names, np.ascontiguousarray(batch))
        if self._table:
            inputs["embeddings"] = self._table.gather(batch)
        return inputs


class _TokenTable:
    def __init__(self, path: Path) -> None:
        self._rows = np.load(path, mmap_mode="r")

    def gather(self, ids: NDArray[Any]) -> NDArray[np.float32]:
        rows = np.asarray(self._rows[ids])
        # Unmap the pages again, or the process would grow toward the size of the table.
        self._rows.base.madvise(mmap.MADV_DONTNEED)
        return rows
