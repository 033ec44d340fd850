"""Rerank through Cohere's SDK, and /rank as JSON and as a form."""

import cohere
import numpy as np
import pytest

from tests.fixtures.servers import picture, png
from tests.gateway.http.support import LONG_TEXT, b64, cosines, data_uri, refusal, sigmoid, softmax

TEXTS = ["a cat", "a red car", "a small house"]
SEEDS = [1, 2, 3]
QUERIES = {"text": ("a dog", "a dog"), "image": (data_uri(9), picture(9))}
DOCUMENTS = {"text": (TEXTS, TEXTS), "image": ([*map(data_uri, SEEDS)], [*map(picture, SEEDS)])}


@pytest.fixture
def sdk(server):
    return cohere.ClientV2(api_key="unused", base_url=server.http)


def column(results, name):
    return [result[name] for result in results]


@pytest.mark.parametrize("documents", DOCUMENTS)
@pytest.mark.parametrize("query", QUERIES)
def test_rerank_scores_every_pair_of_kinds(sdk, server, tiny_siglip2, query, documents):
    cosine = cosines(tiny_siglip2, QUERIES[query][1], DOCUMENTS[documents][1])
    expected = (1 + cosine) / 2 if query == documents else sigmoid(cosine)
    reply = sdk.rerank(model=server.model, query=QUERIES[query][0], documents=DOCUMENTS[documents][0])
    assert [result.index for result in reply.results] == np.argsort(-expected).tolist()
    np.testing.assert_allclose(
        [each.relevance_score for each in reply.results], np.sort(expected)[::-1], rtol=2e-3
    )


def test_a_model_without_a_sigmoid_scores_by_cosine(strict, tiny_clip):
    [result] = strict.post("/v2/rerank", json={"query": "a dog", "documents": [data_uri(1)]}).json()[
        "results"
    ]
    [cosine] = cosines(tiny_clip, "a dog", [picture(1)])
    assert result["relevance_score"] == pytest.approx((1 + cosine) / 2, abs=1e-4)
    assert "document" not in result


def test_a_score_does_not_depend_on_the_other_documents(sdk, server):
    def scores(documents):
        reply = sdk.rerank(model=server.model, query="a dog", documents=documents)
        return {documents[result.index]: result.relevance_score for result in reply.results}

    photos = [data_uri(1), data_uri(2), data_uri(3)]
    together = scores(photos)
    assert list(together.values()) == sorted(together.values(), reverse=True)
    assert together == pytest.approx({each: scores([each])[each] for each in photos}, abs=1e-4)


def test_images_and_texts_are_not_sorted_together(web):
    mixed = ["quarterly tax form", {"image": b64(png(1))}]
    matches = [{"text": "quarterly tax form"}, {"blob": b64(png(1))}]
    for path, body in {
        "/v1/rerank": {"query": "a dog", "documents": mixed},
        "/v2/rerank": {"query": "a dog", "documents": mixed},
        "/rank": {"query": "a dog", "candidates": mixed},
        "/post": {"data": [{"text": "a dog", "matches": matches}], "execEndpoint": "/rank"},
    }.items():
        assert "mix images and texts" in refusal(web.post(path, json=body), 400)


def test_two_of_a_kind_have_no_sigmoid(web):
    [result] = web.post("/rank", json={"query": "a dog", "candidates": ["a cat"]}).json()["results"]
    assert result["sigmoid"] is None


def test_v1_returns_the_top_documents(server, web):
    documents = ["a cat", {"text": "a dog"}]
    sdk = cohere.Client(api_key="unused", base_url=server.http)
    [best] = sdk.rerank(query="a dog", documents=documents, top_n=1).results
    assert (best.index, best.document.text, best.relevance_score) == (1, "a dog", pytest.approx(1))
    reply = web.post(
        "/v1/rerank", json={"query": LONG_TEXT, "documents": [LONG_TEXT], "return_documents": False}
    )
    assert reply.json()["results"] == [{"index": 0, "relevance_score": pytest.approx(1), "truncated": True}]
    assert reply.json()["query_truncated"]


def test_the_sdk_shows_which_item_is_bad(sdk, server):
    with pytest.raises(cohere.BadRequestError, match=r"documents\[1\]: .*empty"):
        sdk.rerank(model=server.model, query="a dog", documents=["a cat", ""])
    with pytest.raises(cohere.BadRequestError, match=r"query: .*empty"):
        sdk.rerank(model=server.model, query="", documents=["a cat"])


def test_no_documents_give_no_results(sdk, server):
    assert sdk.rerank(model=server.model, query="a dog", documents=[]).results == []


def test_rank_gives_every_score(web, server, tiny_siglip2):
    reply = web.post("/rank", json={"query": data_uri(1), "candidates": TEXTS}).json()
    cosine = cosines(tiny_siglip2, picture(1), TEXTS)
    order = np.argsort(-cosine)
    assert column(reply["results"], "index") == order.tolist()
    assert column(reply["results"], "name") == [TEXTS[index] for index in order]
    for name, expected in {"cosine": cosine, "score": softmax(cosine), "sigmoid": sigmoid(cosine)}.items():
        np.testing.assert_allclose(column(reply["results"], name), expected[order], atol=1e-3)
    assert (reply["errors"], reply["devices"]) == ([], server.devices)


def test_rank_takes_uploads_and_ranks_the_good_ones(web, tiny_siglip2):
    # Over the size at which an upload would by default go to a temporary file.
    padded = png(2) + bytes(2 << 20)
    photos = [("één.png", png(1)), ("broken.png", png(5)[:60]), ("two", padded), ("empty.png", b"")]
    files = [("candidates", photo) for photo in photos]
    reply = web.post("/rank", data={"query": "a dog"}, files=files).json()
    scores = softmax(cosines(tiny_siglip2, "a dog", [picture(1), picture(2)]))
    got = {(result["index"], result["name"]): result["score"] for result in reply["results"]}
    assert got == pytest.approx({(0, "één.png"): scores[0], (2, "two"): scores[1]}, abs=1e-3)
    assert [(error["index"], error["name"], error["code"]) for error in reply["errors"]] == [
        (1, "broken.png", "invalid_input"),
        (3, "empty.png", "invalid_input"),
    ]


def test_a_form_takes_a_photo_as_the_query(web, tiny_siglip2):
    reply = web.post("/rank", data={"candidates": TEXTS, "top_k": "1"}, files={"query": png(1)}).json()
    assert column(reply["results"], "index") == [cosines(tiny_siglip2, picture(1), TEXTS).argmax()]
    bad = web.post("/rank", data={"candidates": TEXTS}, files={"query": b"no image"})
    assert refusal(bad, 400).startswith("query: ")


def test_infinitys_rerank_repeats_documents_as_strings_if_asked(web):
    body = {"query": "a dog", "documents": ["a cat", "a dog"]}
    results = web.post("/rerank", json=body | {"return_documents": True}).json()["results"]
    assert [(each["index"], each["document"]) for each in results] == [(1, "a dog"), (0, "a cat")]
    assert "document" not in web.post("/rerank", json=body).json()["results"][0]
