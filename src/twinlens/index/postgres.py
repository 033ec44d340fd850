"""The store that many machines can share: two tables in PostgreSQL, searched exactly by pgvector."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg_pool import ConnectionPool

from twinlens.index import store
from twinlens.index.store import WAIT_SECONDS, Floats, Match, Owner, Record, Tags, id_bytes, id_text
from twinlens.wire.errors import Code, ServiceError

_CONNECT_SECONDS = 10
_MOST_CONNECTIONS = 8
# Vectors stay in their rows, where a scan reads them several times faster than from TOAST.
_SCHEMA = """
CREATE EXTENSION IF NOT EXISTS vector;
CREATE TABLE twinlens (about text NOT NULL);
CREATE TABLE twinlens_items (
    id bytea PRIMARY KEY, tags text NOT NULL, terms bigint[] NOT NULL, vector vector({dimensions}) NOT NULL
) WITH (toast_tuple_target = 8160);
ALTER TABLE twinlens_items ALTER vector SET STORAGE MAIN;
CREATE INDEX ON twinlens_items USING gin (terms);
"""
_PUT = """
INSERT INTO twinlens_items VALUES (%s, %s, %s, %b::real[]) ON CONFLICT (id)
DO UPDATE SET tags = excluded.tags, terms = excluded.terms, vector = excluded.vector
"""
_SEARCH = """
SELECT id, vector <#> %b::real[]::vector AS distance, tags FROM twinlens_items
WHERE terms @> %s::bigint[] ORDER BY distance, id LIMIT %s
"""


def _read_url(url: str) -> dict[str, Any]:
    # libpq's complaints quote the URL, and it takes the rest of a password after / or @ for the host's name.
    if re.fullmatch(r"\w+://([^@/]*@)?[^@]*", url):
        with suppress(psycopg.Error, UnicodeError):
            return conninfo_to_dict(url)
    raise ServiceError(
        Code.SETUP, "cannot read the index's URL: write any @, / or % in a password as %40, %2F or %25"
    )


def _set_up(db: psycopg.Connection[Any]) -> None:
    db.execute(f"SET statement_timeout = '{WAIT_SECONDS}s'")


class PostgresStore:
    def __init__(self, url: str, owner: Owner) -> None:
        self._dimensions = owner.dimensions
        options: dict[str, Any] = {"connect_timeout": _CONNECT_SECONDS} | _read_url(url)
        # A prepared search would keep one plan for every filter.
        options.update(autocommit=True, prepare_threshold=None)
        # Not from the pool, which would hide why it cannot connect.
        with self._explained(Code.SETUP), psycopg.connect(**options) as db, db.transaction():
            db.execute("SELECT pg_advisory_xact_lock(hashtext('twinlens'))")
            if db.execute("SELECT to_regclass('twinlens')").fetchall() == [(None,)]:
                db.execute(_SCHEMA.format(dimensions=owner.dimensions))
                db.execute("INSERT INTO twinlens VALUES (%s)", [store.described(owner)])
            [(about,)] = db.execute("SELECT about FROM twinlens")
            store.check_owner(f"the database {db.info.dbname}", about, owner)
        self._pool = ConnectionPool(
            kwargs=options,
            min_size=1,
            max_size=_MOST_CONNECTIONS,
            open=True,
            configure=_set_up,
            check=ConnectionPool.check_connection,
            timeout=_CONNECT_SECONDS,
            # Its pauses between attempts double until this is up.
            reconnect_timeout=_CONNECT_SECONDS,
        )

    @contextmanager
    def _explained(self, code: Code | None = None) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            # No answer, a lost connection, a deadlock or a restart.
            may_pass = (error.sqlstate or "08").startswith(("08", "40", "57P"))
            cause = str(error).partition("\n")[0]
            code = code or (Code.OVERLOADED if may_pass else Code.SETUP)
            raise ServiceError(code, f"cannot use the index's database: {cause}") from None

    def _fetch(self, query: str, *values: object) -> list[Any]:
        with self._explained(), self._pool.connection() as db:
            return db.execute(query, values).fetchall()

    def put(self, records: Iterable[Record]) -> None:
        rows = [
            (id_bytes(id), json.dumps(tags), store.terms(tags), store.unit(vector, self._dimensions).tolist())
            for id, vector, tags in records
        ]
        with self._explained(), self._pool.connection() as db, db.transaction():
            # In one order, so that two writers cannot deadlock.
            db.cursor().executemany(_PUT, sorted(rows, key=lambda row: row[0]))

    def delete(self, ids: Iterable[str]) -> list[bool]:
        keys = list(map(id_bytes, ids))
        gone = dict(self._fetch("DELETE FROM twinlens_items WHERE id = ANY(%s) RETURNING id, true", keys))
        return [gone.pop(key, False) for key in keys]

    def get(self, id: str) -> Record | None:
        for vector, tags in self._fetch(
            "SELECT vector::real[], tags FROM twinlens_items WHERE id = %s", id_bytes(id)
        ):
            return Record(id, np.array(vector, np.float32), json.loads(tags))
        return None

    def search(self, vector: Floats, limit: int, where: Tags | None = None) -> list[Match]:
        found = self._fetch(
            _SEARCH, store.unit(vector, self._dimensions).tolist(), store.terms(where or {}), limit
        )
        return [Match(id_text(id), -distance, json.loads(tags)) for id, distance, tags in found]

    def close(self) -> None:
        self._pool.close()
