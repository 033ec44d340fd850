"""Several models in one server, and towers that unload while idle."""

import itertools
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor

import clip_client
import grpc
import httpx
import numpy as np
import psutil
import pytest

from tests.fixtures.checkpoints import reference_image_vectors, reference_text_vectors
from tests.fixtures.servers import eventually, picture, png, request_of
from twinlens import Client, ServiceError
from twinlens.wire.messages import FAILED, STREAM_METHOD, Doc, Request
from twinlens.wire.requests import read_model_info


@pytest.fixture(scope="module")
def both(serving, tiny_siglip2, tiny_clip):
    with serving(f"--model={tiny_siglip2},{tiny_clip}", "--idle-timeout=1") as server:
        yield server


def test_each_call_gets_the_model_that_it_names_and_by_default_the_first(both, tiny_siglip2, tiny_clip):
    def check(name, folder):
        expected = [
            *reference_text_vectors(folder, ["a cat"]),
            *reference_image_vectors(folder, [picture(1)]),
        ]
        with Client(both.grpc, model=name) as client:
            # The second round finds the text in that model's own cache.
            for _ in range(2):
                np.testing.assert_allclose(client.encode(["a cat", png(1)]), expected, atol=1e-4)
            fingerprint = client.info().fingerprint
        reply = httpx.post(f"{both.http}/v1/embeddings", json={"input": "a cat", "model": name}, timeout=60)
        np.testing.assert_allclose(reply.json()["data"][0]["embedding"], expected[0], atol=1e-4)
        assert reply.json()["fingerprint"] == reply.headers["twinlens-fingerprint"] == fingerprint
        return fingerprint

    found = [
        check(None, tiny_siglip2),
        check(tiny_clip.name, tiny_clip),
        check(str(tiny_siglip2), tiny_siglip2),
    ]
    assert found[0] == found[2] != found[1]
    listed = httpx.get(f"{both.http}/v1/models").json()["data"]
    assert [(each["id"], each["fingerprint"]) for each in listed] == [model[:2] for model in both.models]
    assert [model[:2] for model in both.models] == [(str(tiny_siglip2), found[0]), (str(tiny_clip), found[1])]

    stock = clip_client.Client(both.grpc).encode(["a cat"], parameters={"model": str(tiny_clip)})
    np.testing.assert_allclose(stock, reference_text_vectors(tiny_clip, ["a cat"]), atol=1e-4)


def test_each_model_scores_in_its_own_way_and_an_unknown_one_is_refused(both, tiny_clip):
    def sigmoid(model):
        body = {
            "query": {"image": f"data:;base64,{b64encode(png(1)).decode()}"},
            "candidates": ["a"],
            "model": model,
        }
        return httpx.post(f"{both.http}/rank", json=body, timeout=60).json()["results"][0]["sigmoid"]

    assert sigmoid(None) > 0 and sigmoid(str(tiny_clip)) is None
    with Client(both.grpc, model="other") as client, pytest.raises(ServiceError, match="not 'other'"):
        client.encode("a cat")


def test_a_failed_reply_in_a_stream_names_the_model_that_was_asked(both, tiny_clip):
    request = request_of([Doc(blob=b"junk")], f"/encode/{tiny_clip.name}")
    with grpc.insecure_channel(both.grpc.removeprefix("grpc://")) as channel:
        (data,) = channel.stream_stream(STREAM_METHOD)(iter([request.SerializeToString()]))
    reply = Request.FromString(data)
    assert (reply.header.status.code, read_model_info(reply).model) == (FAILED, str(tiny_clip))


def test_towers_unload_apart_and_calls_that_race_an_unload_are_not_lost(both):
    def loaded():
        """A tower's weights are a mapped file, and the image tower has decoders."""
        mapped = {each.path for each in psutil.Process(both.pids["encode/rep-0"]).memory_maps()}
        towers = {tower for tower in ("image", "text") if any(f"/{tower}-" in path for path in mapped)}
        return towers | ({"decoders"} if psutil.Process(both.pids["preprocess/rep-0"]).children() else set())

    with Client(both.grpc, retry_for=0) as client, ThreadPoolExecutor(8) as threads:
        expected = client.encode(png(1))
        texts = (f"text {number}" for number in itertools.count())
        eventually(lambda: client.encode(next(texts)).size and loaded() == {"text"})
        eventually(lambda: not loaded())
        assert both.get("/readyz")[0] == 200
        for vector in threads.map(client.encode, [png(1)] * 8):
            np.testing.assert_allclose(vector, expected, atol=1e-6)
    assert "stopped" not in both.log
