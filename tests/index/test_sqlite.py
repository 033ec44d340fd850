import numpy as np
import pytest

from twinlens.index import Owner, Record, SqliteStore
from twinlens.wire.errors import ServiceError

OWNER = Owner("tiny", "abc", 3)
X, Y, Z = np.eye(3, dtype=np.float32)


def test_paths_are_listed_moved_and_searched_by_prefix(tmp_path):
    store = SqliteStore(tmp_path / "new" / "index", OWNER)
    store.put([Record("/a/caf\udce9", X, {"n": 1}), Record("/a/b/y", Y, {}), Record("/ab", Z, {"n": 1})])
    assert store.list_tags("/a/") == {"/a/b/y": {}, "/a/caf\udce9": {"n": 1}}
    assert [match.id for match in store.search(Z + X / 2, 5, {"n": 1.0}, "/a/")] == ["/a/caf\udce9"]

    store.move([("/ab", "/a/b/y", {"n": 2}), ("/a/b/y", "/ab", {}), ("/absent", "/a/c", {})])
    [(ids, vectors)] = store.blocks()
    assert ids == ["/a/b/y", "/a/caf\udce9", "/ab"]
    assert vectors.tolist() == [Z.tolist(), X.tolist(), Y.tolist()]
    assert [match.id for match in store.search(X, 5, {"n": 2})] == ["/a/b/y"]


def test_another_models_index_is_refused(tmp_path):
    SqliteStore(tmp_path, OWNER).close()
    with pytest.raises(ServiceError, match="holds vectors of tiny"):
        SqliteStore(tmp_path, Owner("other", "def", 3))
