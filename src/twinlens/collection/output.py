"""The output of `twinlens embed` while it grows.

New vectors go to a journal in the folder OUT.partial, one transaction each. OUT itself changes once, at the end,
by a rename, so it is whole at every moment.
"""

import errno
import fcntl
import os
import shutil
import sqlite3
from collections import Counter, deque
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from twinlens.collection import npz
from twinlens.collection.changes import Changes
from twinlens.collection.entries import Entry, Stamp, from_blob, from_row, to_blob, to_row
from twinlens.collection.npz import Origin
from twinlens.collection.rows import Outcome
from twinlens.wire.errors import Code, ServiceError

_PARQUET = ".parquet"
_LOCK, _JOURNAL, _DRAFT = "lock", f"journal-{npz.FORMAT_VERSION}.sqlite", "draft"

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
        self.path = path
        self._folder = folder
        self._database = database
        self._stamp = _stamp(path)
        # How many rows with an error this run has added.
        self.failed = 0
        # How many rows of each table that is gone are in the one that is being compared.
        self._found_again: Counter[bytes] = Counter()
        self._kinds: Collection[str] = ()
        # A Parquet file has a row for each input, with both its vectors or its error. An archive has just vectors.
        self.has_rows = path.suffix.lower() == _PARQUET
        self._format: Any = import_module("twinlens.collection.parquet") if self.has_rows else npz
        self._earlier = self._format.Saved(path) if self._stamp else None
        if self._earlier and (extras := ", ".join(self._earlier.extras)):
            parts = "columns" if self.has_rows else "arrays"
            raise ServiceError(
                Code.INVALID, f"{path} has {parts} that would be lost ({extras}): use another file"
            )
        self.changes = Changes(database, self._earlier.entries() if self._earlier else ())
        for row in database.execute("SELECT name, path, stamp FROM journal ORDER BY rowid"):
            self.changes.put(from_row(row))

    def is_empty(self) -> bool:
        return not self._run("SELECT 1 FROM entries")

    def begin(self, origin: Origin, kinds: Collection[str] = ()) -> None:
        self._kinds = kinds
        if self._earlier:
            self._earlier.origin.require(origin, self.path)
        if self._run("SELECT 1 FROM journal"):
            Origin(*self._run("SELECT * FROM origin")).require(origin, self._folder)
        self._run("REPLACE INTO origin (rowid, model, fingerprint, dimensions) VALUES (1, ?, ?, ?)", *origin)

    def add(self, entry: Entry, outcome: Outcome) -> None:
        # A missing file may be on a disk that is not mounted, so what was stored for it stays.
        if outcome.error.endswith(os.strerror(errno.ENOENT)) and self._run(
            "SELECT 1 FROM entries WHERE key = ? AND name = ? AND length(stamp)", *to_row(entry)[:2]
        ):
            return
        if self.has_rows:
            self.failed += bool(outcome.error)
            # Without its whole stamp, it is tried again by the next run.
            self._put(entry.unfinished() if outcome.error else entry, self._format.pack(outcome))
        elif not outcome.error:
            ((kind, vector),) = outcome.vectors.items()
            self._put(entry if kind == "image" else entry._replace(path=""), npz.pack(vector))
        elif entry.is_row or (entry.path and Stamp.parse(entry.stamp).digest):
            # What is stored under this number may be another row's, and under this path is of other content.
            self._drop("key = ?", to_blob(entry.key))

    def reuse_row(self, entry: Entry) -> bool:
        """Whether vectors are stored that are true of a table's row, in its own place or another."""
        key, name, _, stamp = to_row(entry)
        _, number, digest = Stamp.parse(entry.stamp)
        if not digest:
            return False
        if known := self._run("SELECT name FROM entries WHERE key = ? AND stamp = ?", key, stamp):
            if known != (name,):
                self._run("UPDATE entries SET name = ? WHERE key = ?", name, key)
                self.changes.any = True
            return True
        self._run("CREATE INDEX IF NOT EXISTS temp.by_table ON stored (digest, key)")
        find = "SELECT row, key, path FROM stored WHERE digest = ? AND "
        old = self._run(f"{find} key BETWEEN ? AND ?", digest, *_rows_of(key.rpartition(b"#")[0]))
        for other in () if old else self._database.execute(f"{find} inode = ?", (digest, number)):
            table = other[1].rpartition(b"#")[0]
            if not (self._folder.parent / unquote(table, errors="surrogateescape")).exists():
                self._found_again[table] += 1
                old = other
        if old:
            self.changes.put(entry if old[2] else entry._replace(path=""), old[0])
        return bool(old)

    def end_table(self, key: str, count: int) -> None:
        """After `reuse_row` for all its rows: drops those that it has lost, and those under its former name."""
        within = "key BETWEEN ?1 AND ?2"
        beyond = f"{within} AND CAST(substr(key, length(?1) + 1) AS INTEGER) > ?3"
        self.changes.dropped += self._drop(beyond, *_rows_of(to_blob(key)), count)
        for table, found in self._found_again.items():
            # A shard that was deleted to make room may share a few rows with this one by chance.
            if (found,) == self._run(
                f"SELECT count(*) FROM entries WHERE {within} AND length(stamp)", *_rows_of(table)
            ):
                self._drop(within, *_rows_of(table))
        self._found_again.clear()

    def finish(self) -> int:
        """Merge the journal and the changes into OUT, and return how many vectors that holds."""
        (count,) = self._run("SELECT count(*) FROM entries")
        if not self.has_rows and self._run("SELECT count(DISTINCT name) FROM entries") != (count,):
            self._database.executescript(_MAKE_NAMES_UNIQUE)
            self.changes.any = True
        if self.changes.any:
            with _writing(self.path):
                self._save(count)
        return count

    def _put(self, entry: Entry, packed: bytes) -> None:
        # A row that is tried again keeps its place.
        self._run(
            "INSERT INTO journal VALUES (?1, ?2, ?3, ?4, ?5) "
            "ON CONFLICT (key) DO UPDATE SET name = ?2, path = ?3, stamp = ?4, vector = ?5",
            *to_row(entry),
            packed,
        )
        self.changes.put(entry)

    def _drop(self, condition: str, *values: object) -> int:
        self._run(f"DELETE FROM entries WHERE {condition}", *values)
        (count,) = self._run("SELECT changes()")
        self.changes.any |= bool(count)
        return count

    def _run(self, statement: str, *values: object) -> Any:
        with _writing(self.path):
            return self._database.execute(statement, values).fetchone()

    def _save(self, count: int) -> None:
        origin = Origin(*self._run("SELECT * FROM origin"))
        draft = self._folder / _DRAFT
        with draft.open("wb") as file:
            if self._earlier:
                shutil.copymode(self.path, draft)
            if self.has_rows:
                self._format.write(file, origin, self._kinds, self._vectors, self._column)
            else:
                npz.write(file, origin, count, self._vectors(), self._column)
            file.flush()
            os.fsync(file)
        if _stamp(self.path) != self._stamp:
            raise ServiceError(Code.INVALID, f"another program changed {self.path} meanwhile: run this again")
        draft.replace(self.path.resolve())
        # The journal may go only once the rename would outlast a power cut.
        _sync_folder(self._folder.parent)

    def _vectors(self) -> Iterator[bytes]:
        earlier, at = enumerate(self._earlier.packed() if self._earlier else (), 1), 0
        for row, fresh in self._database.execute(
            f"SELECT row, vector FROM entries LEFT JOIN journal ON fresh AND journal.key = entries.key {_IN_ORDER}"
        ):
            while at < (row or 0):
                at, stored = next(earlier)
            yield fresh or stored
        # The archive's checksum is tested at its end.
        deque(earlier, 0)

    def _column(self, field: str) -> Iterator[str]:
        return (
            from_blob(value)
            for (value,) in self._database.execute(f"SELECT {field} FROM entries {_IN_ORDER}")
        )


@contextmanager
def open_output(path: Path) -> Iterator[Output]:
    if path.suffix.lower() not in (npz.SUFFIX, _PARQUET):
        raise ServiceError(Code.INVALID, f"give the output {path} the ending {npz.SUFFIX} or {_PARQUET}")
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


def _rows_of(table: bytes) -> tuple[bytes, bytes]:
    """The range of their keys."""
    return table + b"#", table + b"$"


def _folder_of(output: Path) -> Path:
    return Path(os.path.realpath(output) + npz.UNFINISHED_SUFFIX)


def _stamp(path: Path) -> Stamp | None:
    return Stamp.of(path.stat()) if path.exists() else None


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
