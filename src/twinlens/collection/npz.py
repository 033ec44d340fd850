"""Saved vectors: an .npz file that NumPy opens without pickle, read and written here in flat memory."""

import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import DTypeLike, NDArray

from twinlens.collection.entries import Entry
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.requests import ModelInfo

FORMAT_VERSION = 1
SUFFIX = ".npz"
# Of the folder that holds the work of an unfinished run.
UNFINISHED_SUFFIX = ".partial"
UNFINISHED_FOLDERS = (SUFFIX + UNFINISHED_SUFFIX, ".parquet" + UNFINISHED_SUFFIX)
VECTOR_TYPE = np.dtype("<f4")
_BLOCK_ROWS = 128


class Origin(NamedTuple):
    """The model that made the vectors."""

    model: str
    fingerprint: str
    dimensions: int

    @classmethod
    def of(cls, info: ModelInfo) -> "Origin":
        return cls(info.model, info.fingerprint, info.dimensions)

    def require(self, other: "Origin", holder: Path) -> None:
        if other.fingerprint != self.fingerprint:
            raise ServiceError(
                Code.INVALID,
                f"{holder} holds vectors of {self.model} (fingerprint {self.fingerprint}), which cannot be "
                f"compared with those of {other.model} ({other.fingerprint}): use that model, or another file",
            )


COLUMNS = tuple(f"{field}s" for field in Entry._fields)
_ARRAYS = {"format_version", "model", "fingerprint", "vectors", *COLUMNS}


def pack(vector: NDArray[np.float32]) -> bytes:
    return vector.astype(VECTOR_TYPE).tobytes()


class Saved:
    """A file that `write` made."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(self.path), zipfile.ZipFile(path) as archive:
            arrays = {name.removesuffix(".npy") for name in archive.namelist()}
            if "format_version" in arrays:
                require_format(path, self._value("format_version"), FORMAT_VERSION)
            if not arrays >= _ARRAYS:
                raise ValueError
            # Arrays that the user has added.
            self.extras = sorted(arrays - _ARRAYS)
            with self._array("vectors") as (_, (self.count, dimensions), _):
                self.origin = Origin(self._value("model"), self._value("fingerprint"), dimensions)

    def entries(self) -> Iterator[Entry]:
        return map(Entry._make, zip(*map(self.column, COLUMNS), strict=True))

    def column(self, name: str) -> Iterator[str]:
        return chain.from_iterable(map(np.ndarray.tolist, self.blocks(name)))

    def vectors(self) -> Iterator[NDArray[np.float32]]:
        return chain.from_iterable(self.blocks("vectors"))

    def packed(self) -> Iterator[bytes]:
        return map(pack, self.vectors())

    def blocks(self, name: str) -> Iterator[NDArray[Any]]:
        """An array, some rows at a time."""
        with reading(self.path), self._array(name) as (file, shape, dtype):
            layout = ("U", 1) if name in COLUMNS else ("f", 2)
            if shape[:1] != (self.count,) or (dtype.kind, len(shape)) != layout:
                raise ValueError
            row = np.dtype((dtype, shape[1:]))
            for start in range(0, self.count, _BLOCK_ROWS):
                rows = min(_BLOCK_ROWS, self.count - start)
                yield np.frombuffer(file.read(rows * row.itemsize), row, rows)

    def _value(self, name: str) -> Any:
        with self._array(name) as (file, _, dtype):
            return np.frombuffer(file.read(), dtype).item()

    @contextmanager
    def _array(self, name: str) -> Iterator[tuple[IO[bytes], tuple[int, ...], np.dtype[Any]]]:
        with zipfile.ZipFile(self.path) as archive, archive.open(f"{name}.npy") as file:
            npy.read_magic(file)
            shape, column_major, dtype = npy.read_array_header_1_0(file)
            if column_major:
                raise ValueError
            yield file, shape, dtype


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Around all that reads a saved output, of either kind."""
    try:
        if path.exists() and not path.is_file():
            raise ValueError
        yield
    except (OSError, zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, ValueError) as error:
        if cause := getattr(error, "strerror", None):
            raise ServiceError(Code.INVALID, f"cannot read {path}: {cause}") from None
        raise ServiceError(
            Code.INVALID, f"{path} is not an output of `twinlens embed`, or is damaged; it is left as it is"
        ) from None


def require_format(path: Path, version: int, newest: int) -> None:
    if version > newest:
        raise ServiceError(
            Code.INVALID,
            f"{path} has format {version}, and this twinlens reads up to {newest}: upgrade twinlens",
        )


def write(
    file: IO[bytes],
    origin: Origin,
    count: int,
    vectors: Iterable[bytes],
    column: Callable[[str], Iterable[str]],
) -> None:
    """`column` gives the values of one of `Entry`'s fields, each time that it is called."""
    values = {"format_version": FORMAT_VERSION, "model": origin.model, "fingerprint": origin.fingerprint}
    with zipfile.ZipFile(file, "w") as archive:
        for name, value in values.items():
            array = np.array(value)
            _write_array(archive, name, array.dtype, (), [array.tobytes()])
        _write_array(archive, "vectors", VECTOR_TYPE, (count, origin.dimensions), vectors)
        # NumPy pads every string to the longest, at four bytes a character.
        archive.compression, archive.compresslevel = zipfile.ZIP_DEFLATED, 1
        for name, field in zip(COLUMNS, Entry._fields, strict=True):
            dtype = np.dtype(f"<U{max(map(len, column(field)), default=0) or 1}")
            rows = (np.array(value, dtype).tobytes() for value in column(field))
            _write_array(archive, name, dtype, (count,), rows)


def _write_array(
    archive: zipfile.ZipFile, name: str, dtype: DTypeLike, shape: tuple[int, ...], rows: Iterable[bytes]
) -> None:
    with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
        npy.write_array_header_1_0(
            file, {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
        )
        file.writelines(rows)
