import hashlib
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from twinlens.index import Owner, Record, SqliteStore, codes
from twinlens.wire.errors import ServiceError

OWNER = Owner("tiny", "abc", 3)
X, Y, Z = np.eye(3, dtype=np.float32)
WRITER = """
import itertools, os, sys
from pathlib import Path
import numpy as np
from twinlens.index import Owner, Record, SqliteStore
from twinlens.wire.errors import ServiceError

folder = Path(sys.argv[1])
def reopen():
    return SqliteStore(folder, Owner("tiny", "abc", 3))
def write(store, batch):
    store.put(Record(f"{batch} {each}", np.array([1, batch, each]), {"batch": batch}) for each in range(50))
"""


def test_paths_are_listed_and_searched_by_prefix(tmp_path):
    store = SqliteStore(tmp_path / "new" / "index", OWNER)
    store.put([Record("/a/caf\udce9", X, {"n": 1}), Record("/a/b/y", Y, {}), Record("/ab", Z, {"n": 1})])
    assert store.list_tags("/a/") == {"/a/b/y": {}, "/a/caf\udce9": {"n": 1}}
    assert [match.id for match in store.search(Z + X / 2, 5, {"n": 1.0}, "/a/")] == ["/a/caf\udce9"]
    [(ids, vectors)] = store.blocks("/a/")
    assert (ids, vectors.tolist()) == (["/a/b/y", "/a/caf\udce9"], [Y.tolist(), X.tolist()])


@pytest.mark.parametrize(("dimensions", "spread"), [(255, 1), (256, 0.01), (1152, 1)])
def test_the_best_are_found_in_every_shard_however_alike_or_wide_the_vectors(
    tmp_path, monkeypatch, dimensions, spread
):
    monkeypatch.setattr(codes, "_SHARD", 256)
    chance, store = np.random.default_rng(0), SqliteStore(tmp_path, Owner("m", "f", dimensions))
    vectors = chance.normal(size=dimensions) + spread * chance.normal(size=(900, dimensions))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    store.put(Record(str(row), vector, {"odd": row % 2}) for row, vector in enumerate(vectors))
    for query in [*chance.normal(size=(5, dimensions)), *vectors[::400]]:
        odd = [str(row) for row in np.argsort(-vectors @ query) if row % 2]
        assert {match.id for match in store.search(query, 5, {"odd": 1})} == set(odd[:5])
        assert store.search(query, 1)[0].id == str(np.argmax(vectors @ query))


def test_codes_have_the_bytes_of_format_1():
    """A faiss that packed them another way could not read what users have stored."""
    vectors = ((np.arange(32 * 6).reshape(32, 6) * 37 % 101 - 50) / 40).astype(np.float32)
    stored = codes.Codes(np.eye(6, dtype=np.float32)).encode(vectors)
    assert hashlib.sha256(stored).hexdigest()[:16] == "faa9949c327b21cd"


def test_deleted_rows_are_used_again(tmp_path):
    sizes = []
    for turn in range(4):
        with closing(SqliteStore(tmp_path, OWNER)) as store:
            store.delete(store.list_tags())
            store.put(Record(f"{turn} {row}", X, {}) for row in range(2000))
        sizes.append(store.path.stat().st_size)
    assert sizes[-1] < 1.2 * sizes[0]


def test_a_file_that_is_no_index_is_left_alone(tmp_path):
    (tmp_path / "notes").write_text("my notes " * 99)
    with closing(sqlite3.connect(tmp_path / "other")) as db:
        db.execute("CREATE TABLE items (name)")
    for name, cause in {
        "notes": "not a database",
        "other": "another program's",
        "notes/x": "File exists",
    }.items():
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        with pytest.raises(ServiceError, match=cause):
            SqliteStore(tmp_path / name, OWNER)
        assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_acknowledged_writes_survive_kill_9_and_others_are_all_or_nothing(tmp_path):
    code = (
        WRITER
        + "store = reopen()\nfor n in itertools.count(int(sys.argv[2])): write(store, n); print(n, flush=True)"
    )
    writers = [
        subprocess.Popen([sys.executable, "-c", code, tmp_path, start], stdout=subprocess.PIPE)
        for start in ("0", "1000000")
    ]
    acknowledged = []
    for writer in writers:
        with writer:
            acknowledged += [int(writer.stdout.readline()) for _ in range(5)]
            writer.kill()
            acknowledged += map(int, writer.stdout)
    store = SqliteStore(tmp_path, OWNER)
    stored = {tags["batch"] for tags in store.list_tags().values()}
    assert stored >= set(acknowledged)
    assert {len(store.search(X, 99, {"batch": batch})) for batch in stored} == {50}


def test_a_full_disk_fails_the_write_and_loses_nothing(tmp_path):
    code = """
(folder / "other").write_bytes(bytes(1 << 20))
store = reopen()
try:
    for batch in itertools.count():
        write(store, batch)
except ServiceError as error:
    assert "disk is full" in error.message and batch > 2, (error, batch)
assert len(store.search(np.ones(3), 10**6)) == 50 * batch
store.close()
store = reopen()
assert len(store.search(np.ones(3), 10**6)) == 50 * batch
(folder / "other").unlink()
write(store, batch)
assert len(store.search(np.ones(3), 10**6)) == 50 * batch + 50
"""
    if subprocess.run("unshare -Urm true", shell=True).returncode:
        pytest.skip("it takes a user namespace to mount a small disk")
    script = 'mount -t tmpfs -o size=3m tmpfs "$2" && "$0" -c "$1" "$2"'
    subprocess.run(
        ["unshare", "-Urm", "sh", "-c", script, sys.executable, WRITER + code, tmp_path], check=True
    )
