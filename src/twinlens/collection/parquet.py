"""Saved vectors as a Parquet file with a row for each input, read and written in flat memory."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from twinlens.collection import npz
from twinlens.collection.entries import Entry, to_blob
from twinlens.collection.npz import VECTOR_TYPE, Origin, reading, require_format
from twinlens.collection.rows import Outcome
from twinlens.collection.tables import parquet_batches

FORMAT_VERSION = 1
_KINDS = ("image", "text")
_VECTORS = [f"{kind}_vector" for kind in _KINDS]
# The columns of `Entry`'s fields.
_ENTRY = ["id", "source", "stamp"]
_GROUP_ROWS = 2048


def pack(outcome: Outcome) -> bytes:
    """For the journal: a byte for each kind that says whether it has a vector, the vectors, and the error."""
    vectors = [npz.pack(outcome.vectors[kind]) for kind in _KINDS if kind in outcome.vectors]
    return b"".join([bytes(kind in outcome.vectors for kind in _KINDS), *vectors, to_blob(outcome.error)])


class Saved:
    """A file that `write` made."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path), path.open("rb") as file:
            schema = pq.read_schema(file)
            about = {key.decode(): value.decode() for key, value in (schema.metadata or {}).items()}
            require_format(path, int(about["format_version"]), FORMAT_VERSION)
            self.origin = Origin(about["model"], about["fingerprint"], int(about["dimensions"]))
        # Columns that the user has added.
        self.extras = sorted({*schema.names} - {*_ENTRY, *_VECTORS, "cosine", "error"})
        self._kinds = [kind for kind in _KINDS if f"{kind}_vector" in schema.names]

    def entries(self) -> Iterator[Entry]:
        with reading(self.path):
            for batch in parquet_batches(self.path, _ENTRY, _GROUP_ROWS):
                yield from (Entry(*(row[name] or "" for name in _ENTRY)) for row in batch.to_pylist())

    def packed(self) -> Iterator[bytes]:
        with reading(self.path):
            for batch in parquet_batches(self.path, None, _GROUP_ROWS):
                columns = [batch[f"{kind}_vector"].to_numpy(zero_copy_only=False) for kind in self._kinds]
                for error, *cells in zip(batch["error"].to_pylist(), *columns, strict=True):
                    vectors = {
                        kind: cell for kind, cell in zip(self._kinds, cells, strict=True) if cell is not None
                    }
                    yield pack(Outcome(vectors, error or ""))


def write(
    file: IO[bytes],
    origin: Origin,
    kinds: Iterable[str],
    packed: Callable[[], Iterable[bytes]],
    column: Callable[[str], Iterable[str]],
) -> None:
    """There is a column of vectors for each of `kinds`, and for any other kind that a row has."""
    kinds = {*kinds, *(kind for flags in {row[:2] for row in packed()} for kind in _present(flags))}
    about = {**origin._asdict(), "format_version": FORMAT_VERSION}
    vectors = [
        (f"{kind}_vector", pa.list_(pa.float32(), origin.dimensions)) for kind in _KINDS if kind in kinds
    ]
    cosine = [("cosine", pa.float32())] if len(vectors) == 2 else []
    schema = pa.schema(
        [("id", pa.string()), *vectors, *cosine, *((name, pa.string()) for name in ["error", *_ENTRY[1:]])],
        {key: str(value) for key, value in about.items()},
    )
    rows = zip(packed(), *map(column, Entry._fields), strict=True)
    # A dictionary of a vector's numbers would cost time and save nothing.
    with pq.ParquetWriter(file, schema, use_dictionary=["error"], write_page_checksum=True) as writer:
        while group := list(islice(rows, _GROUP_ROWS)):
            writer.write_table(pa.table(_columns(group, origin.dimensions)).select(schema.names).cast(schema))


def _columns(rows: list[tuple[Any, ...]], dimensions: int) -> dict[str, pa.Array]:
    vectors = np.zeros((len(_KINDS), len(rows), dimensions), VECTOR_TYPE)
    absent = np.array([[not flag for flag in row[0][:2]] for row in rows]).T
    errors = []
    for at, (packed, *_) in enumerate(rows):
        found = np.frombuffer(packed, VECTOR_TYPE, sum(packed[:2]) * dimensions, 2)
        vectors[~absent[:, at], at] = found.reshape(-1, dimensions)
        errors.append(packed[2 + found.nbytes :])
    texts = [errors, *([to_blob(row[at]) for row in rows] for at in (1, 2, 3))]
    return {
        **{
            name: pa.FixedSizeListArray.from_arrays(values.ravel(), dimensions, mask=pa.array(mask))
            for name, values, mask in zip(_VECTORS, vectors, absent, strict=True)
        },
        "cosine": pa.array(np.vecdot(*vectors), mask=absent.any(axis=0)),
        # Parquet's strings are UTF-8, which a file's name need not be.
        **{
            name: pa.array([cell.decode(errors="backslashreplace") or None for cell in cells], pa.string())
            for name, cells in zip(["error", *_ENTRY], texts, strict=True)
        },
    }


def _present(flags: bytes) -> list[str]:
    return [kind for kind, flag in zip(_KINDS, flags, strict=True) if flag]
