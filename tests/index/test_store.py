"""What both stores must do."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest

from twinlens.index import Owner, Record, SqliteStore
from twinlens.index import store as store_module
from twinlens.index.postgres import PostgresStore
from twinlens.wire.errors import ServiceError

OWNER = Owner("tiny", "abc", 24)
X, Y, Z = np.eye(24, dtype=np.float32)[:3]


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def reopen(request, tmp_path):
    """Each call opens the same index again."""
    kind, place = SqliteStore, Path(tmp_path, "new", "index")
    if request.param == "postgres":
        kind, place = PostgresStore, request.getfixturevalue("postgres").new_database()
    with ExitStack() as stack:
        yield lambda owner=OWNER: stack.enter_context(closing(kind(place, owner)))


def ids(matches):
    return [match.id for match in matches]


def test_two_users_agree_with_a_dictionary_through_any_changes(reopen):
    chance, stores, expected = np.random.default_rng(0), [reopen(), reopen()], {}
    assert stores[0].search(X, 5) == []
    for _ in range(40):
        writer, reader = (stores[each] for each in chance.permutation(2))
        names = [str(number) for number in chance.integers(400, size=60)]
        if chance.random() < 0.3:
            assert writer.delete(names) == [expected.pop(name, None) is not None for name in names]
        else:
            records = [Record(name, chance.normal(size=24), {"n": int(chance.integers(3))}) for name in names]
            writer.put(records)
            expected |= {record.id: record for record in records}
        query, limit = chance.normal(size=24), int(chance.choice([1, 10, 1000]))
        for where in ({"n": 1}, {}):
            cosines = {
                id: vector @ query / np.linalg.norm(vector) / np.linalg.norm(query)
                for id, vector, tags in expected.values()
                if where in ({}, tags)
            }
            best = sorted(cosines, key=cosines.get, reverse=True)[:limit]
            assert reader.search(query, limit, where) == [
                (id, pytest.approx(cosines[id], abs=1e-6), expected[id].tags) for id in best
            ]


def test_any_id_and_any_tags_come_back_unchanged(reopen):
    tags = {"\0'\"$.": ["caf\udce9", {"a": None}], "big": 2**70, "half": 0.5}
    names = ["", "a", "A", "a\0b", "caf\udce9", "é", "\udcc3\udca9", "'); DROP TABLE items; --"]
    reopen().put(Record(name, 3 * X, tags) for name in names)
    store = reopen()
    assert sorted(ids(store.search(X, 99, tags))) == sorted(names)
    for name in names:
        id, vector, found = store.get(name)
        assert (id, vector.tolist(), found) == (name, X.tolist(), tags)
    assert store.get("b") is None and store.delete([]) == []


def test_a_filter_means_equality_in_json(reopen):
    store, values = reopen(), [1, "1", True, None, [1], [1, 2], {"a": 1, "b": 2}, 1.5]
    store.put([Record("bare", X, {}), *(Record(json.dumps(each), X, {"k": each, "j": 0}) for each in values)])
    for value in values:
        assert ids(store.search(X, 9, {"j": 0, "k": value})) == [json.dumps(value)]
    assert ids(store.search(X, 9, {"k": 1.0})) == ["1"]
    assert ids(store.search(X, 9, {"k": {"b": 2.0, "a": 1}})) == ['{"a": 1, "b": 2}']
    assert store.search(X, 9, {"k": 1, "j": 1}) == []


@pytest.mark.parametrize("vector", [X[:5], 0 * X, X + np.nan, X + np.inf, X[None]])
def test_a_write_with_a_bad_vector_changes_nothing(reopen, vector):
    store = reopen()
    store.put([Record("a", X, {})])
    with pytest.raises(ServiceError, match="a vector"):
        store.put([Record("a", Y, {}), Record("b", Y, {}), Record("c", vector, {})])
    assert store.search(X, 9) == [("a", 1, {})]


def test_another_model_and_a_later_format_are_refused(reopen, monkeypatch):
    reopen().put([Record("a", X, {})])
    with pytest.raises(ServiceError, match=r"holds vectors of tiny \(fingerprint abc\), not of other"):
        reopen(Owner("other", "def", 24))
    assert reopen(OWNER._replace(name="renamed")).get("a")
    monkeypatch.setattr(store_module, "FORMAT", 0)
    with pytest.raises(ServiceError, match="has format 1, which needs a newer twinlens"):
        reopen()


def test_many_may_create_write_and_search_at_once(reopen):
    def work(store, worker):
        for number in range(10):
            store.put([Record(f"{worker} {number}", X, {"by": worker}), Record("shared", Y, {})])
            assert len(store.search(X, 99, {"by": worker})) == number + 1

    with ThreadPoolExecutor(6) as threads:
        stores = list(threads.map(reopen, [OWNER] * 3))
        list(threads.map(work, 2 * stores, range(6)))
    assert len(reopen().search(X, 99)) == 61
