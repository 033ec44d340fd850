"""clip-as-service's /post. clip_client itself needs pydantic 1 for HTTP, so its messages are spelled out here."""

import numpy as np
import pytest
from google.protobuf.json_format import ParseDict

from tests.fixtures.servers import picture, png
from tests.gateway.http.support import LONG_TEXT, b64, cosines, data_uri, reference, refusal, softmax
from twinlens.wire.messages import Doc, Request


def as_clip_client(endpoint, docs):
    """Every field that a document lacks is there as null."""
    blank = {field.name: None for field in Doc.DESCRIPTOR.fields if field.name != "_metadata"}
    return {
        "header": {"request_id": "r1", "exec_endpoint": endpoint, "target_executor": ""},
        "parameters": {"drop_image_content": True},
        "data": [blank | doc for doc in docs],
        "exec_endpoint": endpoint,
        "target_executor": "",
    }


def test_the_curl_recipe_encodes_every_kind_of_content(web, tiny_siglip2):
    pixels = np.asarray(picture(3))
    docs = [
        {"text": "a cat", "blob": b64(png(7))},
        {"uri": data_uri(1)},
        {"blob": b64(png(2)), "text": ""},
        {"tensor": pixels.tolist()},
        {"tensor": (pixels / 255).tolist()},
    ]
    data = web.post("/post", json={"data": docs, "execEndpoint": "/"}).json()["data"]
    expected = reference(tiny_siglip2, ["a cat", *map(picture, (1, 2, 3, 3))])
    np.testing.assert_allclose([doc["embedding"] for doc in data], expected, atol=1e-4)
    assert (data[2]["blob"], data[3]["tensor"]) == (docs[2]["blob"], docs[3]["tensor"])
    assert len({doc["id"] for doc in data}) == len(docs)


def test_clip_clients_reply_keeps_its_documents_and_parses_as_jinas_request(web):
    own = {"id": "a", "text": LONG_TEXT, "mime_type": "text/plain", "granularity": 2, "location": [1.0, 2.0]}
    docs = [own | {"tags": {"album": ["x", 1]}}, {"id": "b", "blob": b64(png(1))}]
    reply = web.post("/post", json=as_clip_client("/encode", docs)).json()
    text, image = reply.pop("data")
    assert own.items() <= text.items()
    assert text["tags"] == {"album": ["x", 1], "twinlens": {"truncated": True}}
    assert (image["id"], "blob" in image) == ("b", False)
    rest = ParseDict(reply, Request())
    assert (rest.header.request_id, len(rest.routes)) == ("r1", 2)


@pytest.mark.parametrize("path", ["/post", "/rank"])
def test_rank_scores_the_matches_at_either_path(web, tiny_siglip2, path):
    labels = ["a cat", "a red car", "a small house"]
    query = {"uri": data_uri(1), "matches": [{"text": label} for label in labels]}
    [doc] = web.post(path, json=as_clip_client("/rank", [query])).json()["data"]
    expected = softmax(cosines(tiny_siglip2, picture(1), labels))
    assert [match["text"] for match in doc["matches"]] == [labels[index] for index in np.argsort(-expected)]
    scores = [match["scores"]["clip_score"] for match in doc["matches"]]
    np.testing.assert_allclose([score["value"] for score in scores], np.sort(expected)[::-1], atol=1e-3)
    assert scores[0]["op_name"] == "softmax"


def nested(depth, wrap):
    value = {}
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize(
    ("doc", "status", "cause"),
    [
        ({}, 400, "data[1]@"),
        ({"id": "mine", "uri": "/home/private.jpg"}, 400, "document 'mine'"),
        ("private", 400, "data[1]: a document is"),
        ({"text": ["private"]}, 400, "data[1]: text"),
        ({"text": "a", "weight": "private"}, 400, "data[1]: weight"),
        ({"text": "a", "scores": {"private": 1}}, 400, "data[1]: scores"),
        ({"text": "a", "matches": "private"}, 400, "data[1].matches"),
        ({"text": "a", "tags": nested(300, lambda inner: {"private": inner})}, 400, ""),
        ({"blob": "private!"}, 400, "data[1]: blob must be base64"),
        ({"tensor": [[1, 2], [3]]}, 400, "data[1].tensor"),
        ({"tensor": [1] * 100_000 + ["private" * 100_000]}, 400, "data[1].tensor"),
        ({"tensor": {"dense": {"shape": [10**6, 10**6], "dtype": "<f8"}}}, 400, "data[1].tensor"),
        (nested(200, lambda inner: {"chunks": [inner]}), 413, "max_nesting"),
        ({"chunks": [{}] * 20_000}, 413, "max_items"),
    ],
)
def test_a_bad_document_is_named_and_not_quoted(web, doc, status, cause):
    message = refusal(web.post("/post", json={"data": [{"text": "a cat"}, doc]}), status)
    assert cause in message
    assert "private" not in message


@pytest.mark.parametrize("value", ["NaN", "1e999", "9" * 400, '"\\ud83d"', '{"\\ud83d": 1}'])
def test_a_tag_that_the_wire_cannot_hold_is_the_clients_error(web, value):
    body = '{"data": [{"text": "a", "tags": {"tag": VALUE}}]}'.replace("VALUE", value)
    assert "tags" in refusal(web.post("/post", content=body), 400)


def test_pickled_documents_and_unknown_endpoints_are_refused(web):
    assert refusal(web.post("/post", json={"data": {"docs_bytes": b64(b"pickle")}}), 400).startswith("data: ")
    assert "no endpoint" in refusal(web.post("/post", json={"data": [], "execEndpoint": "/index"}), 404)


def test_clip_client_is_told_of_a_wrong_model_with_a_status_whose_message_it_shows(web):
    reply = web.post("/post", json=as_clip_client("/encode/other", [{"text": "a cat"}]))
    assert "this server has" in refusal(reply, 400)


def test_an_empty_document_is_an_error_except_in_clip_clients_profile_call(web):
    assert "empty" in refusal(web.post("/post", json={"data": [{}], "execEndpoint": "/"}), 400)
    assert (
        web.post("/post", json=as_clip_client("/", [{}]) | {"parameters": {"__results__": {}}}).status_code
        == 200
    )
