"""The stock clip_client 0.8.3, unchanged."""

import asyncio

import clip_client
import numpy as np
import pytest
from docarray import Document
from jina.excepts import BadServer

from tests.fixtures.servers import png


@pytest.fixture
def stock(server):
    return clip_client.Client(server.grpc)


def query():
    return Document(blob=png(1), matches=[Document(text=text) for text in ("a cat", "a dog", "tree")])


def test_encode_and_aencode(stock, client, tmp_path):
    path = tmp_path / "photo.png"
    path.write_bytes(png(1))
    texts = [f"text number {number}" for number in range(300)]
    expected = client.encode([path, *texts])
    np.testing.assert_allclose(stock.encode([str(path), *texts]), expected, atol=1e-5)
    np.testing.assert_allclose(asyncio.run(stock.aencode([str(path), *texts])), expected, atol=1e-5)


def test_rank_and_arank(stock, client):
    expected = client.rank(png(1), ["a cat", "a dog", "tree"])
    for (ranked,) in (stock.rank([query()]), asyncio.run(stock.arank([query()]))):
        assert ranked.matches.texts == [match.candidate for match in expected]
        scores = ranked.matches[:, "scores__clip_score__value"]
        assert scores == pytest.approx([match.score for match in expected], abs=1e-5)


@pytest.mark.parametrize("content", [(), ("a cat",)])
def test_profile(stock, content):
    times = stock.profile(*content)
    assert 0 <= times["CLIP model"] <= times["Server"] <= times["Roundtrip"] + 1


def test_a_bad_item_raises_and_is_named(stock):
    with pytest.raises(BadServer, match="broken-photo"):
        stock.encode([Document(text="fine"), Document(id="broken-photo", blob=b"\xff\xd8\xff half")])
