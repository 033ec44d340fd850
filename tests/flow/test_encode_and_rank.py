"""/encode and /rank on a real Flow, through Jina's own client and raw calls."""

import base64

import grpc
import jina
import numpy as np
import pytest
from docarray import Document, DocumentArray

from tests.fixtures.checkpoints import reference_image_vectors, reference_text_vectors
from tests.fixtures.servers import as_documents, picture, png, request_of, send
from twinlens.wire.requests import docs_of, error_of


@pytest.fixture
def post(server):
    def call(endpoint, docs, **parameters):
        return jina.Client(host=server.grpc).post(endpoint, DocumentArray(docs), parameters=parameters)

    return call


def refusal(server, request):
    with pytest.raises(grpc.RpcError) as caught:
        send(server.grpc, request)
    return caught.value.code().name, caught.value.details()


@pytest.mark.parametrize("endpoint", ["/encode", "/"])
def test_mixed_request_matches_transformers_and_keeps_order(post, tiny_siglip2, endpoint):
    uri = "data:image/png;base64," + base64.b64encode(png(3)).decode()
    sent = [
        Document(id="z", text="A Photo of a cat!"),
        Document(id="y", blob=png(1)),
        Document(id="x", tensor=np.asarray(picture(2))),
        Document(id="w", uri=uri),
        Document(id="v", text="a red car", uri="/no/such/file.png"),
    ]
    docs = post(endpoint, sent)

    texts = reference_text_vectors(tiny_siglip2, ["A Photo of a cat!", "a red car"])
    images = reference_image_vectors(tiny_siglip2, [picture(1), picture(2), picture(3)])
    assert docs[:, "id"] == list("zyxwv")
    assert docs.embeddings.dtype == np.float32
    np.testing.assert_allclose(docs.embeddings, [texts[0], *images, texts[1]], atol=1e-4)


def test_documents_come_back_as_sent(server):
    doc = Document(blob=png(1), tags={"album": {"year": 2020}}, modality="photo", weight=2, granularity=5)
    doc.chunks.append(Document(text="left alone"))
    request = request_of([doc])
    (reply,) = docs_of(send(server.grpc, request))
    assert reply.HasField("embedding")
    reply.ClearField("embedding")
    assert reply == docs_of(request)[0]


@pytest.mark.parametrize("drop", [False, True])
def test_files_come_back_to_their_own_documents(server, client, drop):
    """The gateway swaps files for numbers on the way, so some of these files look like those."""
    unselected = [Document(blob=blob) for blob in (b"0", png(2), b"1", b"99", png(1))]
    docs = [Document(blob=png(n), chunks=unselected, matches=unselected[::-1]) for n in (1, 2, 1)]
    request = request_of([*docs, Document(blob=b"0")], item_errors=True, drop_image_content=drop)
    reply = as_documents(send(server.grpc, request))

    assert [doc.content for doc in reply] == ([None] * 4 if drop else [png(1), png(2), png(1), b"0"])
    assert reply["@c,m"].blobs == DocumentArray(docs)["@c,m"].blobs
    np.testing.assert_allclose(reply[:3].embeddings, client.encode([png(1), png(2), png(1)]), atol=1e-5)
    assert "not an image" in reply[3].tags["twinlens"]["error"]


def test_arrays_with_the_same_bytes_and_other_shapes_stay_apart(server, client):
    wide = np.asarray(picture(1))
    arrays = [wide, wide.reshape(64, 32, 3), wide]
    request = request_of([Document(tensor=array) for array in arrays])
    reply = as_documents(send(server.grpc, request))
    for doc, array in zip(reply, arrays, strict=True):
        np.testing.assert_array_equal(doc.tensor, array)
        np.testing.assert_allclose(doc.embedding, client.encode(array), atol=1e-5)
    assert not np.allclose(*reply[:2].embeddings, atol=1e-3)


def test_drop_image_content(post):
    docs = post("/encode", [Document(blob=png(1)), Document(text="kept")], drop_image_content=True)
    assert [doc.content for doc in docs] == [None, "kept"]


@pytest.mark.parametrize("name", ["access_paths", "traversal_paths"])
def test_access_paths(post, name):
    parent = Document(text="parent", chunks=[Document(text="child"), Document(blob=png(1))])
    (doc,) = post("/encode", [parent], **{name: "@c"})
    assert doc.embedding is None
    assert doc.chunks.embeddings.shape == (2, 64)


def test_a_large_request_is_put_back_in_order(server, client):
    docs = [Document(blob=png(n)) if n % 3 else Document(text=f"text {n}") for n in range(150)]
    together = as_documents(send(server.grpc, request_of(docs))).embeddings
    np.testing.assert_allclose(together, [client.encode(doc) for doc in docs], atol=1e-5)


def test_repeats_are_encoded_once(server, post):
    before = server.metric("twinlens_items_total", stage="encode")
    docs = [Document(text="seen only in this test") for _ in range(9)] + [
        Document(blob=png(5)) for _ in range(9)
    ]
    assert post("/encode", docs).embeddings.shape == (18, 64)
    assert post("/encode", docs[:9]).embeddings.shape == (9, 64)
    assert server.metric("twinlens_items_total", stage="encode") - before == 2


@pytest.mark.parametrize("query", [{"text": "a dog"}, {"blob": png(9)}], ids=["text", "image"])
@pytest.mark.parametrize("kind", ["text", "image"])
def test_rank_gives_the_three_scores_best_first(post, tiny_siglip2, query, kind):
    if kind == "text":
        matches = [Document(id="0", text="a cat"), Document(id="1", text="tree")]
    else:
        matches = [Document(id="0", blob=png(1)), Document(id="1", tensor=np.asarray(picture(2)))]
    (doc,) = post("/rank", [Document(**query, matches=matches)])

    *texts, dog = reference_text_vectors(tiny_siglip2, ["a cat", "tree", "a dog"])
    *images, ninth = reference_image_vectors(tiny_siglip2, [picture(1), picture(2), picture(9)])
    cosine = np.array(texts if kind == "text" else images) @ (dog if "text" in query else ninth)
    logits = np.exp(3.0) * cosine
    expected = {
        "clip_score": ("softmax", np.exp(logits) / np.exp(logits).sum()),
        "clip_score_cosine": ("cosine", cosine),
        "clip_score_sigmoid": ("sigmoid", 1 / (1 + np.exp(4.0 - logits))),
    }
    if ("text" in query) == (kind == "text"):
        del expected["clip_score_sigmoid"]
    assert all(match.scores.keys() == expected.keys() for match in doc.matches)
    order = np.argsort(-cosine)
    assert doc.matches[:, "id"] == [str(index) for index in order]
    assert all(match.embedding is None for match in doc.matches)
    for name, (operation, values) in expected.items():
        assert {match.scores[name].op_name for match in doc.matches} == {operation}
        np.testing.assert_allclose(
            [match.scores[name].value for match in doc.matches], values[order], atol=1e-3
        )


def test_a_model_without_a_bias_gives_no_sigmoid(serving, tiny_clip):
    with serving(f"--model={tiny_clip}") as server:
        reply = send(server.grpc, request_of([Document(blob=png(1), matches=[Document(text="a")])], "/rank"))
    assert set(docs_of(reply)[0].matches[0].scores) == {"clip_score", "clip_score_cosine"}


def test_every_reply_carries_the_fingerprint(server):
    for request in (request_of([]), request_of([Document(text="no matches")], "/rank")):
        reply = send(server.grpc, request)
        assert reply.parameters["__results__"]["twinlens"]["fingerprint"] == server.fingerprint
        assert [doc.text for doc in docs_of(reply)] == [doc.text for doc in docs_of(request)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [({}, "empty"), ({"text": ""}, "empty"), ({"text": " \n"}, "empty"), ({"blob": png(1)[:200]}, "PNG")],
)
def test_a_bad_item_fails_a_plain_request_by_name(server, content, cause):
    code, message = refusal(server, request_of([Document(text="fine"), Document(id="culprit", **content)]))
    assert code == "INVALID_ARGUMENT"
    assert "'culprit'" in message
    assert cause in message


def test_a_stream_goes_on_after_a_failed_request(server):
    outcomes = []
    jina.Client(host=server.grpc).post(
        "/encode",
        [Document(text="one"), Document(blob=b"junk"), Document(text="three")],
        request_size=1,
        on_error=lambda reply: None,
        on_always=lambda reply: outcomes.append((len(reply.docs), list(reply.status.exception.stacks))),
    )
    assert outcomes == [(1, []), (0, []), (1, [])]


def test_shared_ids_are_refused_unless_the_client_goes_by_position(server, client):
    docs = [Document(id="same", text="cat"), Document(id="same", text="dog")]
    assert (
        refusal(server, request_of(docs))[1]
        == "document 'same': another document in the request has the same id"
    )
    reply = as_documents(send(server.grpc, request_of(docs, item_errors=True)))
    np.testing.assert_allclose(reply.embeddings, client.encode(["cat", "dog"]), atol=1e-5)


def test_unknown_endpoints_and_models(server, tiny_siglip2):
    docs = [Document(text="cat")]
    assert refusal(server, request_of(docs, "/index")) == (
        "NOT_FOUND",
        "no endpoint '/index': this Flow has /encode, /rank",
    )
    assert refusal(server, request_of(docs, "/encode/ViT-B/32"))[0] == "NOT_FOUND"
    assert docs_of(send(server.grpc, request_of(docs, f"/encode/{tiny_siglip2.name}")))[0].HasField(
        "embedding"
    )


def test_a_client_cannot_steer_the_stages(server, client):
    forged = Document(
        text="cat", modality="request", embedding=np.ones(64), tags={"twinlens": {"error": "old"}}
    )
    request = request_of([forged])
    request.header.target_executor = "rank"
    (doc,) = docs_of(send(server.grpc, request))
    assert error_of(doc) is None
    np.testing.assert_allclose(as_documents(request_of([doc]))[0].embedding, client.encode("cat"), atol=1e-6)
