import asyncio
import datetime
import pickle
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest
from docarray import Document
from jina.types.request.data import DataRequest

from tests.fixtures.checkpoints import reference_image_vectors
from tests.fixtures.servers import picture, png, write_flow
from twinlens import AsyncClient, Client, ItemErrors, ServiceError, TruncationWarning
from twinlens.client.session import Session

TAGS = {"year": 2024, "weight": 0.5, "people": ["é", None], "camera": {"flash": False}}


@pytest.fixture(scope="module")
def library(serving, tmp_path_factory):
    executor = {"name": "library", "uses": "tests.client.executors.Library"}
    flow = write_flow(tmp_path_factory.mktemp("flow"), extra=[(4, executor)])
    with serving(flow) as server, Client(server.grpc) as client:
        client.call("/index", ({"id": number, "image": png(number), "tags": TAGS} for number in range(3)))
        client.address = server.grpc
        yield client


def test_matches_come_with_ids_tags_vectors_and_scores(library, tiny_siglip2):
    (query,) = library.call("/search", png(1), limit=2).documents
    best, second = query["matches"]
    assert (best["id"], best["tags"], best["image"]) == ("1", TAGS, png(1))
    assert type(best["tags"]["year"]) is int
    vectors = reference_image_vectors(tiny_siglip2, [picture(1), picture(int(second["id"]))])
    np.testing.assert_allclose([query["vector"], second["vector"]], vectors, atol=1e-4)
    assert second["scores"] == {"cosine": pytest.approx(1 - vectors[0] @ vectors[1], abs=1e-4)}
    assert library.call("/search", best, limit=1).documents[0]["matches"][0]["id"] == "1"


def test_parameters_go_in_and_results_come_out(library):
    asked = {"numbers": np.arange(2), "folder": Path("a"), "endpoint": 2**53}
    expected = {"stored": 3, "asked": {"numbers": [0, 1], "folder": "a", "endpoint": 2**53}, "model": None}
    assert library.call("/describe", asked=asked, endpoint=1, documents=2) == ([], {"library": expected})
    with pytest.raises(ServiceError, match="cannot send parameters: JSON has no set"):
        library.call("/describe", asked={1})


def test_the_async_client_names_its_model(library):
    async def use():
        async with AsyncClient(library.address, model=model) as client:
            return await client.call("/describe")

    model = library.info().model
    assert asyncio.run(use()).results["library"]["model"] == model


def test_a_docarray_document_keeps_its_id_and_tags(client):
    (found,) = client.call("/encode", Document(id="a", text="cat.jpg", tags=TAGS)).documents
    assert (found["id"], found["text"], found["tags"]) == ("a", "cat.jpg", TAGS)


def test_a_bad_document_costs_one_document(client):
    bad = {
        "no 'embedding'": {"id": "a", "embedding": [1.0]},
        "needs a value": {"id": "b", "image": None},
        "an id is": {"id": 1.5, "text": "a"},
        "tags are a mapping": {"text": "a", "tags": ["b"]},
        "would be rounded": {"text": "a", "tags": {"n": 2**53 + 1}},
        "JSON has no date": {"text": "a", "tags": {"day": datetime.date.min}},
        "JSON compliant": {"text": "a", "tags": {"n": np.nan}},
        "surrogates": {"text": "a", "id": "\ud800"},
        "finite": {"vector": [np.nan]},
        "one row": {"vector": np.ones((2, 2))},
        "cannot read the array": {"vector": "a"},
        "name an image": "cat.jpg",
        "PNG": png(1)[:300],
    }
    with pytest.raises(ItemErrors) as caught:
        client.call("/encode", [*bad.values(), {"id": "good", "text": "a cat"}])
    failed = pickle.loads(pickle.dumps(caught.value))
    assert list(failed.errors) == list(range(len(bad)))
    for cause, error in zip(bad, failed.errors.values(), strict=True):
        assert cause in str(error)
    assert [document["id"] for document in failed.reply.documents] == ["good"]


def test_nothing_is_sent_when_every_document_is_bad(library):
    with pytest.raises(ItemErrors) as caught:
        library.call("/describe", [None])
    assert caught.value.reply == ([], {})


def test_a_cut_text_is_reported(client):
    with pytest.warns(TruncationWarning, match="item 1") as warned:
        client.call("/encode", ["short", "word " * 90])
    assert warned[0].filename == __file__


def test_an_unknown_endpoint(library):
    with pytest.raises(ServiceError, match="/search"):
        library.call("/serch", "a cat")


def test_own_vectors_and_bare_ids_arrive_as_jina_reads_them():
    class Echo:
        def submit(self, request, has_images):
            self.docs = DataRequest(request.SerializeToString()).docs
            (reply := Future()).set_result(request)
            return reply

    sent = [{"id": "a"}, {"vector": [0.5, 1], "tags": TAGS}, {"id": np.int64(7), "vector": np.ones(2)}]
    documents, _ = Session(echo := Echo()).call("/index", sent)
    assert [doc.content for doc in echo.docs] == [None] * 3
    assert (echo.docs[0].id, echo.docs[0].embedding, echo.docs[1].tags, echo.docs[2].id) == (
        "a",
        None,
        TAGS,
        "7",
    )
    np.testing.assert_array_equal(echo.docs[1:].embeddings, np.float32([[0.5, 1], [1, 1]]), strict=True)
    assert documents[0] == {"id": "a", "tags": {}, "scores": {}, "matches": []}
    assert documents[1]["vector"].tolist() == [0.5, 1]
