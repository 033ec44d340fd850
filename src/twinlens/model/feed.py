"""Turns a batch of pixels or token ids into the inputs of a built graph."""

import json
import mmap
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from twinlens.inputs.spec import TextSpec
from twinlens.model.failure import as_setup_error
from twinlens.wire.errors import Code, ServiceError

# The table is either a copy, or a link to the checkpoint's file with a note of where it lies there.
TOKEN_TABLE, TOKEN_LINK, _PLACE = "tokens.npy", "tokens.safetensors", "token-place.json"
_ROW_CHECKSUMS = "token-checksums.npy"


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
        self._table = _TokenTable(folder) if "embeddings" in shapes else None

    def __call__(self, batch: NDArray[Any]) -> dict[str, NDArray[Any]]:
        if self.trims:
            batch = batch[:, : text_lengths(batch, self._text).max()]
        inputs = dict.fromkeys(self._names, np.ascontiguousarray(batch))
        if self._table:
            inputs["embeddings"] = self._table.gather(batch)
        return inputs


def save_token_table(folder: Path, rows: NDArray[np.float32], lasting: Sequence[Path]) -> None:
    """Link to the one of the `lasting` safetensors files that holds these very rows, or else copy them."""
    rows = np.ascontiguousarray(rows)
    np.save(folder / _ROW_CHECKSUMS, np.fromiter(map(xxh3_64_intdigest, rows), np.uint64))
    for path in lasting:
        with suppress(OSError), path.open("rb") as file:  # not every file system has links
            for tensor in json.loads(file.read(int.from_bytes(file.read(8), "little"))).values():
                if (tensor.get("dtype"), tensor.get("shape")) == ("F32", list(rows.shape)):
                    place = {"offset": file.tell() + tensor["data_offsets"][0], "shape": rows.shape}
                    if np.array_equal(np.memmap(path, np.float32, "r", **place), rows):
                        (folder / TOKEN_LINK).symlink_to(os.path.relpath(path, folder))
                        (folder / _PLACE).write_text(json.dumps(place))
                        return
    np.save(folder / TOKEN_TABLE, rows)


class _TokenTable:
    """Too large to check at each start, so each row is checked as it is read."""

    def __init__(self, folder: Path) -> None:
        path = folder / (TOKEN_LINK if (folder / _PLACE).exists() else TOKEN_TABLE)
        self._damage = f"{path} is damaged", "delete it, and start twinlens again"
        with as_setup_error(*self._damage):
            if path.name == TOKEN_TABLE:
                self._rows = np.load(path, mmap_mode="r")
            else:
                self._rows = np.memmap(path, np.float32, "r", **json.loads((folder / _PLACE).read_bytes()))
        # A read-only cache from twinlens 0.1 has none.
        self._checksums = np.load(folder / _ROW_CHECKSUMS) if (folder / _ROW_CHECKSUMS).exists() else None

    def gather(self, ids: NDArray[Any]) -> NDArray[np.float32]:
        distinct, places = np.unique(ids, return_inverse=True)
        rows = np.asarray(self._rows[distinct], np.float32)
        # Unmap the pages again, or the process would grow toward the size of the table.
        self._rows.base.madvise(mmap.MADV_DONTNEED)
        if self._checksums is not None and self._checksums[distinct].tolist() != list(
            map(xxh3_64_intdigest, rows)
        ):
            raise ServiceError(Code.SETUP, ": ".join(self._damage))
        return rows[places.reshape(ids.shape)]
