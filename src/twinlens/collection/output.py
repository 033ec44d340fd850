"""The output of `twinlens embed` while it grows.

New vectors go to a journal in the folder OUT.partial, one transaction each. OUT itself changes once, at the end,
by a rename, so it is whole at every moment.
"""

import fcntl
import os
import shutil
import sqlite3
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinlens.collection import npz as store
from twinlens.collection.changes import Changes
from twinlens.collection.entries import Entry, Stamp, from_blob, from_row, to_row
from twinlens.collection.npz import Origin, Saved
from twinlens.wire.errors import Code, ServiceError

_LOCK, _JOURNAL, _DRAFT = "lock", f"journal-{store.FORMAT_VERSION}.sqlite", "draft"

_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS origin (model, fingerprint, dimensions);
CREATE TABLE IF NOT EXISTS journal (key UNIQUE, name, path, stamp, vector);
"""
# The rows of the earlier OUT in their places, then the new ones.
_IN_ORDER = "ORDER BY row IS NULL, row, entries.rowid"
# Texts keep their names, and so does the first image to have one. Other images go by their absolute paths.
# What still repeats, such as two long texts that were cut, is numbered.
_MAKE_NAMES_UNIQUE = """
UPDATE entries SET name = path WHERE length(path) AND (
    name IN (SELECT name FROM entries WHERE NOT length(path))
    OR rowid NOT IN (SELECT min(rowid) FROM entries GROUP BY name));
UPDATE entries SET name = CAST(name || ' #' || rowid AS BLOB)
    WHERE rowid NOT IN (SELECT min(rowid) FROM entries GROUP BY name);
"""


class Output:
    def __init__(self, path: Path, folder: Path, database: sqlite3.Connection) -> None:
        self._path = path
        self._folder = folder
        self._database = database
        self._stamp = _stamp(path)
        self._earlier = Saved(path) if self._stamp else None
        if self._earlier and (extras := ", ".join(self._earlier.extras)):
            raise ServiceError(
                Code.INVALID, f"{path} has arrays that would be lost ({extras}): use another file"
            )
        self.changes = Changes(database, self._earlier.entries() if self._earlier else ())
        for row in database.execute("SELECT name, path, stamp FROM journal ORDER BY rowid"):
            self.changes.put(from_row(row))

    def begin(self, origin: Origin) -> None:
        if self._earlier:
            self._earlier.origin.require(origin, self._path)
        if self._run("SELECT 1 FROM journal"):
            Origin(*self._run("SELECT * FROM origin")).require(origin, self._folder)
        self._run("REPLACE INTO origin (rowid, model, fingerprint, dimensions) VALUES (1, ?, ?, ?)", *origin)

    def add(self, entry: Entry, vector: NDArray[np.float32]) -> None:
        self._run("REPLACE INTO journal VALUES (?, ?, ?, ?, ?)", *to_row(entry), _to_bytes(vector))
        self.changes.put(entry)

    def finish(self) -> int:
        """Merge the journal and the changes into OUT, and return how many vectors that holds."""
        (count,) = self._run("SELECT count(*) FROM entries")
        if self._run("SELECT count(DISTINCT name) FROM entries") != (count,):
            self._database.executescript(_MAKE_NAMES_UNIQUE)
            self.changes.any = True
        if self.changes.any:
            with _writing(self._path):
                self._save(count)
        return count

    def _run(self, statement: str, *values: object) -> Any:
        with _writing(self._path):
            return self._database.execute(statement, values).fetchone()

    def _save(self, count: int) -> None:
        origin = Origin(*self._run("SELECT * FROM origin"))
        draft = self._folder / _DRAFT
        with draft.open("wb") as file:
            if self._earlier:
                shutil.copymode(self._path, draft)
            store.write(file, origin, count, self._vectors(), self._column)
            file.flush()
            os.fsync(file)
        if _stamp(self._path) != self._stamp:
            raise ServiceError(
                Code.INVALID, f"another program changed {self._path} meanwhile: run this again"
            )
        draft.replace(self._path.resolve())
        # The journal may go only once the rename would outlast a power cut.
        _sync_folder(self._folder.parent)

    def _vectors(self) -> Iterator[bytes]:
        earlier, at = enumerate(self._earlier.vectors() if self._earlier else (), 1), 0
        for row, fresh in self._database.execute(
            f"SELECT row, vector FROM entries LEFT JOIN journal ON fresh AND journal.key = entries.key {_IN_ORDER}"
        ):
            while at < (row or 0):
                at, stored = next(earlier)
            yield fresh or _to_bytes(stored)
        # The archive's checksum is tested at its end.
        deque(earlier, 0)

    def _column(self, field: str) -> Iterator[str]:
        return (
            from_blob(value)
            for (value,) in self._database.execute(f"SELECT {field} FROM entries {_IN_ORDER}")
        )


@contextmanager
def open_output(path: Path) -> Iterator[Output]:
    if path.suffix.lower() != store.SUFFIX:
        raise ServiceError(
            Code.INVALID, f"the output is a NumPy archive: give {path} the ending {store.SUFFIX}"
        )
    with ExitStack() as stack:
        with _writing(path):
            folder = stack.enter_context(_held(path))
            output = Output(path, folder, stack.enter_context(_journal(folder)))
        yield output


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise ServiceError(Code.SETUP, f"cannot write {path}: {cause}") from None
    except sqlite3.DatabaseError as error:
        raise ServiceError(Code.SETUP, f"{_folder_of(path)} is damaged ({error}): remove it") from None


@contextmanager
def _journal(folder: Path) -> Iterator[sqlite3.Connection]:
    """It stays on disk only if the block fails with work in it."""
    spent = not (folder / _JOURNAL).exists()
    database = sqlite3.connect(folder / _JOURNAL, isolation_level=None)
    try:
        database.executescript(_SCHEMA)
        spent = False
        yield database
        spent = True
    finally:
        (folder / _DRAFT).unlink(missing_ok=True)
        with suppress(sqlite3.Error):
            spent = spent or not database.execute("SELECT 1 FROM journal").fetchone()
        database.close()
        if spent:
            for file in folder.glob(f"{_JOURNAL}*"):
                file.unlink()


@contextmanager
def _held(output: Path) -> Iterator[Path]:
    """Keep other runs out of the folder. The kernel lets go when this process ends, however it ends."""
    folder = _folder_of(output)
    folder.mkdir(exist_ok=True)
    path = folder / _LOCK
    with path.open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A run that was just ending may have removed the file that this one opened.
            held = os.path.samestat(os.fstat(lock.fileno()), path.stat())
        except (BlockingIOError, FileNotFoundError):
            held = False
        if not held:
            raise ServiceError(Code.UNAVAILABLE, f"another `twinlens embed` is writing {output}")
        try:
            yield folder
        finally:
            path.unlink(missing_ok=True)
            lock.close()
            with suppress(OSError):
                folder.rmdir()


def _to_bytes(vector: NDArray[np.float32]) -> bytes:
    return vector.astype(store.VECTOR_TYPE).tobytes()


def _folder_of(output: Path) -> Path:
    return Path(os.path.realpath(output) + store.UNFINISHED_SUFFIX)


def _stamp(path: Path) -> Stamp | None:
    return Stamp.of(path.stat()) if path.exists() else None


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
