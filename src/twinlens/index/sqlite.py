"""The embedded store: one SQLite file."""

import fcntl
import json
import os
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from twinlens.index import store
from twinlens.index.store import Floats, Match, Owner, Record, Tags, id_bytes, id_text
from twinlens.wire.errors import Code, ServiceError

BLOCK = 4096
WAIT_SECONDS = 60

# Vectors have a table of their own, so that listing ids does not read them. A row's number is never used twice.
SCHEMA = """
PRAGMA page_size = 16384;
PRAGMA journal_mode = WAL;
BEGIN;
CREATE TABLE twinlens (about TEXT NOT NULL);
CREATE TABLE items (row INTEGER PRIMARY KEY AUTOINCREMENT, id BLOB NOT NULL UNIQUE, tags TEXT NOT NULL);
CREATE TABLE vectors (row INTEGER PRIMARY KEY, vector BLOB NOT NULL);
CREATE TABLE terms (term INTEGER, row INTEGER, PRIMARY KEY (term, row)) WITHOUT ROWID;
"""
UNDER = "id >= ? AND id < ?"


def _under(prefix: str) -> tuple[bytes, bytes]:
    return id_bytes(prefix), id_bytes(prefix) + b"\xff"  # UTF-8 never has this byte.


class SqliteStore:
    """A `Store` in a file, which is made if it is not there. It also lists, moves, and searches by id prefix."""

    def __init__(self, path: Path, owner: Owner) -> None:
        self.path = path / "index.sqlite" if path.is_dir() else path
        self._dimensions = owner.dimensions
        with self._explained():
            self._create(owner)
            # Two connections, so that a search never waits for a write.
            self._reader, self._writer = ((self._connect(), threading.Lock()) for _ in range(2))

    def _connect(self) -> sqlite3.Connection:
        db = sqlite3.connect(self.path, WAIT_SECONDS, isolation_level=None, check_same_thread=False)
        db.execute("PRAGMA synchronous = FULL")
        return db

    def _create(self, owner: Owner) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # SQLite does not wait its turn to switch to WAL, so two first users would collide.
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            with closing(self._connect()) as db:
                tables = db.execute("SELECT name FROM sqlite_master").fetchall()
                if not tables:
                    db.executescript(SCHEMA)
                    db.execute("INSERT INTO twinlens VALUES (?)", [store.described(owner)])
                    db.commit()
                elif ("twinlens",) not in tables:
                    raise ServiceError(Code.SETUP, f"{self.path} is another program's database, not an index")
                store.check_owner(
                    str(self.path), db.execute("SELECT about FROM twinlens").fetchone()[0], owner
                )
        finally:
            os.close(folder)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, OSError) as error:
            busy = getattr(error, "sqlite_errorname", "") == "SQLITE_BUSY"
            code = Code.UNAVAILABLE if busy else Code.SETUP
            raise ServiceError(code, f"cannot use the index {self.path}: {error}") from error

    @contextmanager
    def _transaction(self, write: bool = False) -> Iterator[sqlite3.Connection]:
        db, lock = self._writer if write else self._reader
        with lock, self._explained(), db:
            db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield db

    def put(self, records: Iterable[Record]) -> None:
        with self._transaction(write=True) as db:
            self._put(db, records)

    def _put(self, db: sqlite3.Connection, records: Iterable[Record]) -> None:
        for id, vector, tags in records:
            self._remove(db, id)
            row = db.execute(
                "INSERT INTO items VALUES (NULL, ?, ?)", [id_bytes(id), json.dumps(tags)]
            ).lastrowid
            db.execute("INSERT INTO vectors VALUES (?, ?)", [row, store.unit(vector, self._dimensions).data])
            db.executemany("INSERT INTO terms VALUES (?, ?)", [(term, row) for term in store.terms(tags)])

    def move(self, moves: Iterable[tuple[str, str, Tags]]) -> None:
        """For each (old id, new id, tags), keeps the vector under the new id, which may be the old one.

        All happen at once, so two ids may swap. An old id that is not there is passed over.
        """
        with self._transaction(write=True) as db:
            found = [(record, new, tags) for old, new, tags in moves if (record := self._get(db, old))]
            for record, _, _ in found:
                self._remove(db, record.id)
            self._put(db, [Record(new, record.vector, tags) for record, new, tags in found])

    def delete(self, ids: Iterable[str]) -> list[bool]:
        with self._transaction(write=True) as db:
            return [self._remove(db, id) for id in ids]

    def _remove(self, db: sqlite3.Connection, id: str) -> bool:
        found = db.execute("SELECT row, tags FROM items WHERE id = ?", [id_bytes(id)]).fetchall()
        for row, tags in found:
            db.execute("DELETE FROM items WHERE row = ?", [row])
            db.execute("DELETE FROM vectors WHERE row = ?", [row])
            terms = [(term, row) for term in store.terms(json.loads(tags))]
            db.executemany("DELETE FROM terms WHERE term = ? AND row = ?", terms)
        return bool(found)

    def get(self, id: str) -> Record | None:
        with self._transaction() as db:
            return self._get(db, id)

    def _get(self, db: sqlite3.Connection, id: str) -> Record | None:
        query = "SELECT vector, tags FROM items JOIN vectors USING (row) WHERE id = ?"
        found = db.execute(query, [id_bytes(id)]).fetchone()
        return Record(id, np.frombuffer(found[0], np.float32), json.loads(found[1])) if found else None

    def list_tags(self, prefix: str = "") -> dict[str, Tags]:
        """The tags of every id that starts with `prefix`."""
        with self._transaction() as db:
            rows = db.execute(f"SELECT id, tags FROM items WHERE {UNDER}", _under(prefix)).fetchall()
        # One parse for all is several times quicker than one for each.
        tags = json.loads(f"[{','.join(tags for _, tags in rows)}]")
        return dict(zip((id_text(id) for id, _ in rows), tags, strict=True))

    def blocks(self, prefix: str = "") -> Iterator[tuple[list[str], Floats]]:
        """Every id that starts with `prefix`, in order, and their vectors, a few thousand at a time."""
        query = (
            f"SELECT id, vector FROM items JOIN vectors USING (row) WHERE {UNDER} ORDER BY id LIMIT {BLOCK}"
        )
        start, end = _under(prefix)
        while True:
            with self._transaction() as db:
                rows = db.execute(query, [start, end]).fetchall()
            if not rows:
                return
            yield [id_text(id) for id, _ in rows], self._matrix(rows)
            start = rows[-1][0] + b"\0"

    def _matrix(self, rows: list[tuple[object, bytes]]) -> Floats:
        return np.frombuffer(b"".join(vector for _, vector in rows), np.float32).reshape(-1, self._dimensions)

    def search(self, vector: Floats, limit: int, where: Tags | None = None, prefix: str = "") -> list[Match]:
        query, terms = store.unit(vector, self._dimensions), store.terms(where or {})
        has_terms = " AND EXISTS (SELECT 1 FROM terms WHERE term = ? AND terms.row = items.row)" * len(terms)
        best: list[tuple[float, int]] = []
        with self._transaction() as db:
            select = f"SELECT row, vector FROM items JOIN vectors USING (row) WHERE {UNDER}{has_terms}"
            cursor = db.execute(select, [*_under(prefix), *terms])
            while rows := cursor.fetchmany(BLOCK):
                best += zip((-self._matrix(rows) @ query).tolist(), (row for row, _ in rows), strict=True)
                best = sorted(best)[:limit]
            found = [
                db.execute("SELECT id, tags FROM items WHERE row = ?", [row]).fetchone() for _, row in best
            ]
        return [
            Match(id_text(id), -score, json.loads(tags))
            for (score, _), (id, tags) in zip(best, found, strict=True)
        ]

    def close(self) -> None:
        for db, lock in (self._reader, self._writer):
            with lock:
                db.close()
