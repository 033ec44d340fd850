"""Split, then a made-up encoder, then rank, against docarray's own reading of access paths."""

import asyncio

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.documents import everything, forests
from tests.fixtures.servers import as_documents, request_of
from twinlens.pipeline.access_paths import selected
from twinlens.pipeline.items import drop_content, pending
from twinlens.pipeline.stages import Rank, Split
from twinlens.wire.arrays import read_array, write_array
from twinlens.wire.errors import ServiceError
from twinlens.wire.requests import docs_of, error_of, set_tags

PATHS = ["@r", "@c", "@m", "@r,c", "@cm", "@r,m", "@mm,cc", "@c[:1]", "@r1:,m[-2:]", "@r[::2]c"]


def vector(text):
    angle = ord(text) / 3
    return np.array([np.cos(angle), np.sin(angle)], np.float32)


@pytest.fixture(scope="module")
def round_trip():
    split, rank = Split(max_text_chars=100), Rank()

    def run(docs, endpoint, path):
        request = request_of(docs, endpoint, access_paths=path, item_errors=True)
        chosen = {doc.id for doc in as_documents(request)[path]}
        asyncio.run(split.process(request))
        texts = [item.text for item in pending(request)]
        assert len(texts) == len(set(texts))
        for item in list(pending(request)):
            write_array(item.embedding, vector(item.text))
            drop_content(item)
        set_tags(docs_of(request)[0], logit_scale=10, logit_bias=None)
        asyncio.run(rank.process(request))
        return docs_of(request), chosen

    return run


@settings(derandomize=True, deadline=None, max_examples=150)
@given(forests, st.sampled_from(PATHS))
def test_encode_changes_only_the_results_of_the_chosen_documents(round_trip, docs, path):
    reply, chosen = round_trip(docs, "/encode", path)
    for doc in everything(reply):
        assert doc.HasField("embedding") == (doc.id in chosen and bool(doc.text))
        assert (error_of(doc) is not None) == (doc.id in chosen and not doc.text)
        if doc.HasField("embedding"):
            assert read_array(doc.embedding).tolist() == vector(doc.text).tolist()
        doc.ClearField("embedding")
        doc.ClearField("tags")
    assert list(reply) == docs


@settings(derandomize=True, deadline=None, max_examples=150)
@given(forests, st.sampled_from(PATHS))
def test_rank_sorts_each_querys_own_matches(round_trip, docs, path):
    reply, chosen = round_trip(docs, "/rank", path)
    sent = {doc.id: doc for doc in everything(docs)}
    assert sorted(doc.id for doc in everything(reply)) == sorted(sent)
    for query in everything(reply):
        expected = list(sent[query.id].matches)
        if query.id in chosen and query.text:
            cosines = {match.id: vector(match.text) @ vector(query.text) for match in expected if match.text}
            got = [match.scores["clip_score_cosine"].value for match in query.matches[: len(cosines)]]
            assert got == sorted(got, reverse=True)
            assert got == pytest.approx(
                [cosines[match.id] for match in query.matches[: len(cosines)]], abs=1e-6
            )
            total = sum(match.scores["clip_score"].value for match in query.matches[: len(cosines)])
            assert total == pytest.approx(1 if cosines else 0)
        else:
            assert [match.id for match in query.matches] == [match.id for match in expected]


@pytest.mark.parametrize(
    "path", ["@x", "@", "@r,", "@c[::0]", "@.[photo]", "@" + "c" * 100, "@r" + ",c" * 50, 5]
)
def test_a_bad_access_path_is_refused(path):
    with pytest.raises(ServiceError, match="access path"):
        selected(request_of([], access_paths=path))
