"""Embed through Cohere's SDK."""

import base64

import cohere
import numpy as np
import pytest

from tests.fixtures.servers import picture
from tests.gateway.http.support import LONG_TEXT, data_uri, reference, refusal

TEXTS = ["a cat", "a red car"]
WORDS = {"type": "text", "text": "cat.jpg"}
PHOTO = {"type": "image_url", "image_url": {"url": data_uri(1)}}


@pytest.fixture
def embed(server):
    sdk = cohere.ClientV2(api_key="unused", base_url=server.http)
    return lambda **fields: sdk.embed(model=server.model, input_type="search_document", **fields)


def test_v1_gives_bare_floats_unless_types_are_named(server, tiny_siglip2):
    sdk = cohere.Client(api_key="unused", base_url=server.http)
    # The SDK sends 96 texts at a time, and joins the replies.
    reply = sdk.embed(texts=TEXTS * 50)
    assert (reply.response_type, reply.texts) == ("embeddings_floats", TEXTS * 50)
    np.testing.assert_allclose(reply.embeddings, np.tile(reference(tiny_siglip2, TEXTS), (50, 1)), atol=1e-4)

    reply = sdk.embed(images=[data_uri(1), data_uri(2)], input_type="image", embedding_types=["float"])
    expected = reference(tiny_siglip2, [picture(1), picture(2)])
    np.testing.assert_allclose(reply.embeddings.float_, expected, atol=1e-4)
    assert (reply.texts, reply.meta.billed_units.images) == ([], 2)


def test_v2_takes_texts_and_images_in_one_list(embed, web, tiny_siglip2):
    expected = reference(tiny_siglip2, [picture(1), "cat.jpg", "a cat"])
    reply = embed(inputs=[{"content": [PHOTO]}, {"content": [WORDS]}])
    np.testing.assert_allclose(reply.embeddings.float_, expected[:2], atol=1e-4)

    reply = embed(texts=[data_uri(1), "a cat"])
    np.testing.assert_allclose(reply.embeddings.float_, expected[::2], atol=1e-4)
    tokens = web.post("/v1/embeddings", json={"input": "a cat"}).json()["usage"]["prompt_tokens"]
    assert (reply.meta.billed_units.input_tokens, reply.meta.billed_units.images) == (tokens, 1)


def test_every_type_holds_the_same_vector(embed):
    got = embed(texts=["a cat"], embedding_types=["float", "base64", "binary", "ubinary"]).embeddings
    assert np.frombuffer(base64.b64decode(got.base64[0]), "<f4").tolist() == got.float_[0]
    signs = "".join("01"[number > 0] for number in got.float_[0])
    assert "".join(f"{byte:08b}" for byte in got.ubinary[0]) == signs
    assert "".join(f"{byte + 128:08b}" for byte in got.binary[0]) == signs


def test_a_long_text_is_cut_only_as_asked(embed):
    assert embed(texts=TEXTS, truncate="NONE").meta.warnings == []
    [warning] = embed(texts=["a cat", LONG_TEXT]).meta.warnings
    assert warning.startswith("texts[1] outran")
    for truncate in ("NONE", "START"):
        with pytest.raises(cohere.BadRequestError, match=r"texts\[1\]: the text outruns"):
            embed(texts=["a cat", LONG_TEXT], truncate=truncate)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "just one of"),
        ({"texts": TEXTS, "images": [data_uri(1)]}, "just one of"),
        ({"texts": ["a cat", ""]}, "texts[1]: "),
        ({"texts": ["/data/cat.jpg"]}, "seems to name an image"),
        ({"images": [data_uri(1), "/data/cat.jpg"]}, "images[1]: "),
        (
            {"inputs": [{"content": [WORDS]}, {"content": [WORDS, PHOTO]}]},
            "inputs[1]: content must be one part",
        ),
        ({"inputs": ["a cat"]}, "inputs[0]: "),
        ({"texts": TEXTS, "embedding_types": ["int8"]}, "embedding_types: "),
        ({"texts": TEXTS, "output_dimension": 7}, "output_dimension: "),
        ({"texts": TEXTS, "max_tokens": 2}, "max_tokens: "),
    ],
)
def test_what_cannot_be_done_is_refused(web, body, message):
    assert message in refusal(web.post("/v2/embed", json=body), 400)
