"""The embedded store: one SQLite file."""

import fcntl
import json
import os
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinlens.index import store
from twinlens.index.codes import BLOCK, Codes, Rows, new_rotation
from twinlens.index.store import WAIT_SECONDS, Floats, Match, Owner, Record, Tags, id_bytes, id_text
from twinlens.wire.errors import Code, ServiceError

_ROWS_AT_ONCE = 4096
# Rows are numbered from 0 with no gaps: a deleted one has no id until it is used again. Vectors are kept apart
# from ids, so that a listing does not read them. A block's codes get a new version whenever they change.
_SCHEMA = """
PRAGMA page_size = 16384;
PRAGMA journal_mode = WAL;
BEGIN;
CREATE TABLE twinlens (about TEXT NOT NULL, rotation BLOB NOT NULL);
CREATE TABLE items (row INTEGER PRIMARY KEY, id BLOB UNIQUE, tags TEXT NOT NULL);
CREATE TABLE vectors (row INTEGER PRIMARY KEY, vector BLOB NOT NULL);
CREATE TABLE terms (term INTEGER, row INTEGER, PRIMARY KEY (term, row)) WITHOUT ROWID;
CREATE TABLE codes (version INTEGER PRIMARY KEY AUTOINCREMENT, block INTEGER UNIQUE, codes BLOB NOT NULL);
"""
_UNDER = "id >= ? AND id < ?"
_AMONG = "row IN (SELECT value FROM json_each(?))"


def _under(prefix: str) -> tuple[bytes, bytes]:
    return id_bytes(prefix), id_bytes(prefix) + b"\xff"  # UTF-8 never has this byte.


def _rows(db: sqlite3.Connection, source: str, *values: object) -> Rows:
    """Fetched as one string, which takes a fraction of the time of a tuple for each."""
    (joined,) = db.execute(f"SELECT group_concat(row) FROM {source}", values).fetchone()
    return np.fromstring(joined or "", np.int64, sep=",")


class SqliteStore:
    """A `Store` in a file, which is made if it is not there. It also lists and searches by id prefix."""

    def __init__(self, path: Path, owner: Owner) -> None:
        self._dimensions, self.path = owner.dimensions, path
        with self._explained():
            if path.is_dir():
                self.path = path / "index.sqlite"
            self._codes = Codes(np.frombuffer(self._create(owner), np.float32).reshape(-1, owner.dimensions))
            # Two connections, so that a search never waits for a write.
            self._reader, self._writer = ((self._connect(), threading.Lock()) for _ in range(2))
        self._loaded_version = 0
        self._last_filter: tuple[object, NDArray[np.uint8]] | None = None

    def _connect(self) -> sqlite3.Connection:
        db = sqlite3.connect(self.path, WAIT_SECONDS, isolation_level=None, check_same_thread=False)
        db.executescript(
            "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA journal_size_limit = 67108864"
        )
        return db

    def _create(self, owner: Owner) -> bytes:
        """Gives the rotation."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # SQLite does not wait its turn to switch to WAL, so two first users would collide.
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            with closing(self._connect()) as db:
                tables = db.execute("SELECT name FROM sqlite_master").fetchall()
                if not tables:
                    db.executescript(_SCHEMA)
                    about = store.described(owner), new_rotation(owner.dimensions).tobytes()
                    db.execute("INSERT INTO twinlens VALUES (?, ?)", about)
                    db.commit()
                elif ("twinlens",) not in tables:
                    raise ServiceError(Code.SETUP, f"{self.path} is another program's database, not an index")
                store.check_owner(
                    str(self.path), db.execute("SELECT about FROM twinlens").fetchone()[0], owner
                )
                return db.execute("SELECT rotation FROM twinlens").fetchone()[0]
        finally:
            os.close(folder)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, OSError) as error:
            busy = getattr(error, "sqlite_errorname", "") == "SQLITE_BUSY"
            code = Code.OVERLOADED if busy else Code.SETUP
            raise ServiceError(code, f"cannot use the index {self.path}: {error}") from error

    @contextmanager
    def _transaction(self, write: bool = False) -> Iterator[sqlite3.Connection]:
        db, lock = self._writer if write else self._reader
        with lock, self._explained(), db:
            db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield db

    def put(self, records: Iterable[Record]) -> None:
        with self._transaction(write=True) as db:
            blocks = set()
            for id, vector, tags in records:
                self._free(db, id)
                (row,) = db.execute(
                    "SELECT coalesce((SELECT row FROM items WHERE id IS NULL), (SELECT max(row) + 1 FROM items), 0)"
                ).fetchone()
                db.execute("REPLACE INTO items VALUES (?, ?, ?)", [row, id_bytes(id), json.dumps(tags)])
                db.executemany("INSERT INTO terms VALUES (?, ?)", [(term, row) for term in store.terms(tags)])
                db.execute(
                    "REPLACE INTO vectors VALUES (?, ?)", [row, store.unit(vector, self._dimensions).data]
                )
                blocks.add(row // BLOCK)
            for block in sorted(blocks):
                query = "SELECT row, vector FROM vectors WHERE row >= ? AND row < ?"
                vectors = self._matrix(db.execute(query, [block * BLOCK, (block + 1) * BLOCK]).fetchall())
                db.execute("REPLACE INTO codes VALUES (NULL, ?, ?)", [block, self._codes.encode(vectors)])

    def delete(self, ids: Iterable[str]) -> list[bool]:
        with self._transaction(write=True) as db:
            return [self._free(db, id) for id in ids]

    def _free(self, db: sqlite3.Connection, id: str) -> bool:
        if not (found := db.execute("SELECT row, tags FROM items WHERE id = ?", [id_bytes(id)]).fetchone()):
            return False
        row, terms = found[0], store.terms(json.loads(found[1]))
        db.execute("UPDATE items SET id = NULL, tags = '{}' WHERE row = ?", [row])
        db.executemany("DELETE FROM terms WHERE term = ? AND row = ?", [(term, row) for term in terms])
        return True

    def get(self, id: str) -> Record | None:
        with self._transaction() as db:
            query = "SELECT vector, tags FROM items JOIN vectors USING (row) WHERE id = ?"
            found = db.execute(query, [id_bytes(id)]).fetchone()
        return Record(id, np.frombuffer(found[0], np.float32), json.loads(found[1])) if found else None

    def list_tags(self, prefix: str = "") -> dict[str, Tags]:
        """The tags of every id that starts with `prefix`."""
        with self._transaction() as db:
            rows = db.execute(f"SELECT id, tags FROM items WHERE {_UNDER}", _under(prefix)).fetchall()
        # One parse for all is several times quicker than one for each.
        tags = json.loads(f"[{','.join(tags for _, tags in rows)}]")
        return dict(zip((id_text(id) for id, _ in rows), tags, strict=True))

    def blocks(self, prefix: str = "") -> Iterator[tuple[list[str], Floats]]:
        """Every id that starts with `prefix`, in order, and their vectors, a few thousand at a time."""
        query = f"SELECT id, vector FROM items JOIN vectors USING (row) WHERE {_UNDER} ORDER BY id LIMIT ?"
        start, end = _under(prefix)
        while True:
            with self._transaction() as db:
                rows = db.execute(query, [start, end, _ROWS_AT_ONCE]).fetchall()
            if not rows:
                return
            yield [id_text(id) for id, _ in rows], self._matrix(rows)
            start = rows[-1][0] + b"\0"

    def _matrix(self, rows: list[tuple[Any, bytes]]) -> Floats:
        return np.frombuffer(b"".join(vector for _, vector in rows), np.float32).reshape(-1, self._dimensions)

    def search(self, vector: Floats, limit: int, where: Tags | None = None, prefix: str = "") -> list[Match]:
        query, terms = store.unit(vector, self._dimensions), store.terms(where or {})
        with self._transaction() as db:
            # This process's copy of the codes catches up with what any process has written.
            changed = "SELECT version, block, codes FROM codes WHERE version > ? ORDER BY version"
            for version, block, codes in db.execute(changed, [self._loaded_version]):
                self._codes.load(block, codes)
                self._loaded_version = version
            allowed = self._allowed(db, terms, prefix)
            if limit < 1 or not allowed.any():
                return []
            matches = []
            for row, cosine in self._codes.nearest(query, limit, allowed, partial(self._cosines, db, query)):
                id, tags = db.execute("SELECT id, tags FROM items WHERE row = ?", [row]).fetchone()
                matches.append(Match(id_text(id), cosine, json.loads(tags)))
            return matches

    def _allowed(self, db: sqlite3.Connection, terms: list[int], prefix: str) -> NDArray[np.uint8]:
        """A bit for each row that passes the filter."""
        key = db.execute("PRAGMA data_version").fetchone(), terms, prefix
        if not self._last_filter or self._last_filter[0] != key:
            passes = np.ones(db.execute("SELECT coalesce(max(row) + 1, 0) FROM items").fetchone(), bool)
            passes[_rows(db, "items WHERE id IS NULL")] = False
            sources: list[Any] = [("terms WHERE term = ?", term) for term in terms]
            for source in sources + [(f"items WHERE {_UNDER}", *_under(prefix))] * bool(prefix):
                passes &= np.bincount(_rows(db, *source), minlength=len(passes)) > 0
            self._last_filter = key, np.packbits(passes, bitorder="little")
        return self._last_filter[1]

    def _cosines(self, db: sqlite3.Connection, query: Floats, rows: Rows) -> Floats:
        """`rows` are in order."""
        cursor = db.execute(
            f"SELECT row, vector FROM vectors WHERE {_AMONG} ORDER BY row", [str(rows.tolist())]
        )
        parts = iter(partial(cursor.fetchmany, _ROWS_AT_ONCE), [])
        return np.hstack([query[:0], *(np.vecdot(self._matrix(part), query) for part in parts)])

    def close(self) -> None:
        for db, lock in (self._reader, self._writer):
            with lock:
                db.close()
        self._codes.close()
