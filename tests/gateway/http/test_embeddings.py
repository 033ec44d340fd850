"""OpenAI's routes, through OpenAI's SDK."""

import numpy as np
import openai
import pytest

from tests.fixtures.checkpoints import TINY_DIMENSIONS
from tests.fixtures.servers import picture, png
from tests.gateway.http.support import LONG_TEXT, b64, data_uri, reference


@pytest.fixture
def sdk(server):
    with openai.OpenAI(base_url=f"{server.http}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture
def embed(sdk, server):
    return lambda items, **options: sdk.embeddings.create(input=items, **{"model": server.model, **options})


def vectors(reply):
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return [each.embedding for each in reply.data]


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float", "dimensions": TINY_DIMENSIONS}])
def test_every_form_of_item_gives_the_reference_vector(embed, tiny_siglip2, options):
    unlabelled = f"data:application/octet-stream;base64,{b64(png(4))}"
    items = [
        "a cat",
        data_uri(1),
        {"text": "a dog"},
        {"image": data_uri(2)},
        {"image": b64(png(3))},
        unlabelled,
    ]
    meant = ["a cat", picture(1), "a dog", picture(2), picture(3), picture(4)]
    np.testing.assert_allclose(vectors(embed(items, **options)), reference(tiny_siglip2, meant), atol=1e-4)


def test_a_string_that_only_resembles_an_image_is_text(embed, tiny_siglip2):
    texts = ["data: the new oil, they say", "a logo for node.js", "abcd"]
    np.testing.assert_allclose(vectors(embed(texts)), reference(tiny_siglip2, texts), atol=1e-4)


def test_modality_says_what_bare_strings_are(embed, tiny_siglip2):
    as_image = embed(b64(png(1)), extra_body={"modality": "image"})
    as_text = embed("data:image/cat", extra_body={"modality": "text"})
    expected = reference(tiny_siglip2, [picture(1), "data:image/cat"])
    np.testing.assert_allclose(vectors(as_image) + vectors(as_text), expected, atol=1e-4)


def test_a_reply_reports_cut_texts_tokens_and_the_fingerprint(embed, server):
    reply = embed(["a cat", LONG_TEXT, data_uri(1)])
    assert [each.truncated for each in reply.data] == [False, True, False]
    # Two words and the end token, then a full context.
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == 3 + 64
    assert (reply.model, reply.fingerprint) == (server.model, server.fingerprint)


def test_the_most_items_that_openai_takes_keep_their_order(embed, tiny_siglip2):
    texts = [f"cat {number}" for number in range(2048)]
    got = np.array(vectors(embed(texts)))
    np.testing.assert_allclose(got[::400], reference(tiny_siglip2, texts[::400]), atol=1e-4)


def test_the_model_may_be_left_out_and_the_input_empty(web, server):
    reply = web.post("/v1/embeddings", json={"input": []})
    assert reply.json()["data"] == []
    assert reply.headers["twinlens-fingerprint"] == server.fingerprint


def test_json_as_curl_windows_and_javascript_write_it(web, tiny_siglip2):
    body = '\ufeff{"input": "a cat \\ud83d"}'.encode()
    reply = web.post(
        "/v1/embeddings", content=body, headers={"Content-Type": "application/x-www-form-urlencoded"}
    )
    got = reply.json()["data"][0]["embedding"]
    np.testing.assert_allclose([got], reference(tiny_siglip2, ["a cat \ufffd"]), atol=1e-4)


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        ("", "empty"),
        ({"image": b64(b"private bytes")}, "image"),
        ({"image": "/home/private.jpg"}, "opens no paths"),
        ("data:image/png;base64,private!", "base64"),
        ([101, 102], "token ids"),
        ({"text": "private", "image": "private"}, "an item is"),
        (None, "an item is"),
    ],
)
def test_a_bad_item_fails_the_request_with_its_index_and_cause(embed, item, cause):
    with pytest.raises(openai.BadRequestError) as raised:
        embed(["a cat", item, "a dog"])
    message = raised.value.body["message"]
    assert message.startswith("input[1]: ")
    assert cause in message
    assert "private" not in message
    assert raised.value.code == "invalid_input"


def test_other_models_and_dimensions_are_refused(embed, sdk):
    with pytest.raises(openai.NotFoundError, match="text-embedding-3-small"):
        embed("a cat", model="text-embedding-3-small")
    with pytest.raises(openai.NotFoundError, match="this server has"):
        sdk.models.retrieve("other/model")
    with pytest.raises(openai.BadRequestError, match=f"vectors have {TINY_DIMENSIONS}"):
        embed("a cat", dimensions=32)


def test_models_lists_the_one_served(sdk, server):
    [model] = sdk.models.list()
    assert (model.id, model.fingerprint, model.devices) == (server.model, server.fingerprint, server.devices)
    assert sdk.models.retrieve(model.id) == model
