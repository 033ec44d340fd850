"""Limits, admission and cancellation."""

import threading
from concurrent.futures import ThreadPoolExecutor

import clip_client
import grpc
import numpy as np
import psutil
import pytest
from docarray import Document

from tests.fixtures.servers import eventually, png, request_of, send, write_flow
from twinlens import Client, ServiceError
from twinlens.wire.errors import Code
from twinlens.wire.messages import IMAGE_BYTES_KEY, UNARY_METHOD, Doc

LIMITS = {
    "max_request_bytes": "4MiB",
    "max_items": 100,
    "max_matches": 10,
    "max_nesting": 3,
    "max_pixels": 10_000,
    "max_text_chars": 1000,
    "max_items_in_flight": 40,
}


@pytest.fixture(scope="module")
def small(serving, tmp_path_factory):
    """Low limits, and a device that takes 20 ms for each item."""
    folder = tmp_path_factory.mktemp("small")
    (folder / "all").write_text("0.02")
    flow = write_flow(folder, settings=LIMITS, encode={"uses": "tests.flow.executors.CuedEncode"})
    with serving(flow, "--threads=1", CUES=str(folder)) as server:
        yield server


def nested(levels):
    return Doc(text="a", chunks=[nested(levels - 1)] if levels > 1 else [])


def hollow_tensor():
    doc = Doc()
    doc.tensor.dense.shape.extend([40_000, 40_000, 3])
    doc.tensor.dense.dtype = "|u1"
    return doc


def tag_bomb():
    doc = Doc(text="a")
    values = doc.tags.get_or_create_list("list").values
    for _ in range(500_000):
        values.add()
    return doc


@pytest.mark.parametrize(
    ("docs", "message"),
    [
        (lambda: [Doc(blob=bytes(5 << 20))], "larger than max"),
        (lambda: [Doc(text="a")] * 101, "max_items"),
        (lambda: [Doc()] * 1_500_000, "max_items"),
        (lambda: [tag_bomb()], "fields"),
        (lambda: [Doc(text="a", matches=[Doc(text="b")] * 11)], "max_matches"),
        (lambda: [nested(4)], "max_nesting"),
        (lambda: [Doc(blob=png(1, (101, 100)))], "max_pixels"),
        (lambda: [Doc(text="a" * 1001)], "max_text_chars"),
        (lambda: [hollow_tensor()], "came with 0 bytes"),
    ],
)
def test_past_a_limit_is_refused_without_using_memory(small, docs, message):
    processes = [psutil.Process(pid) for pid in small.pids.values()]
    before = sum(process.memory_info().rss for process in processes)
    with pytest.raises(grpc.RpcError) as caught:
        send(small.grpc, request_of(docs()))
    assert message in caught.value.details()
    assert sum(process.memory_info().rss for process in processes) - before < 50 << 20


def test_at_each_limit_is_served(small):
    docs = [nested(3), Doc(text="a" * 1000, matches=[Doc(text="b")] * 10), Doc(blob=png(1, (100, 100)))]
    reply = send(small.grpc, request_of(docs + [Doc(text="a")] * 85))
    assert all(doc.HasField("embedding") for doc in reply.data.docs.docs)


def test_the_client_fits_its_requests_to_the_limits_and_loses_only_what_cannot_fit(small):
    padded = [png(1) + bytes(size << 20) for size in (0, 3, 2, 5, 0)]
    with Client(small.grpc) as client:
        results = list(client.stream([*padded, None, *["a cat"] * 150]))
        assert len(client.rank(png(1), [f"label {number}" for number in range(25)])) == 25
    assert [each.index for each in results] == list(range(156))
    assert {each.index: each.error.code for each in results if each.error} == {
        3: Code.TOO_LARGE,
        5: Code.INVALID,
    }


def test_a_backlog_of_images_lets_small_requests_past_and_refuses_another_large_one(small):
    images = [png(number) for number in range(100)]
    with Client(small.grpc, batch_size=100, retry_for=0) as client, ThreadPoolExecutor(2) as threads:
        backlog = [threads.submit(client.encode, images) for _ in range(2)]
        eventually(lambda: small.metric("twinlens_admitted_ratio", kind="image") > 0.7)
        with pytest.raises(grpc.RpcError) as caught:
            send(small.grpc, request_of([Doc(blob=image) for image in images]))
        assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert client.encode("an urgent query").shape == client.encode(png(1)).shape == (64,)
        assert not any(request.done() for request in backlog)


def test_an_announced_request_is_refused_before_it_is_sent(small):
    unsent = threading.Event()
    with (
        grpc.insecure_channel(small.grpc.removeprefix("grpc://")) as channel,
        pytest.raises(grpc.RpcError) as caught,
    ):
        channel.stream_unary(UNARY_METHOD)(iter(unsent.wait, True), metadata=[(IMAGE_BYTES_KEY, "5000000")])
    unsent.set()
    assert "max_request_bytes" in caught.value.details()


def test_our_client_retries_and_streams_are_slowed(small):
    images = [png(number) for number in range(64)]
    refused = small.metric("twinlens_errors_total", code="overloaded")
    with Client(small.grpc, batch_size=16) as client, ThreadPoolExecutor(1) as thread:
        ours = thread.submit(client.encode, images)
        streamed = clip_client.Client(small.grpc).encode([Document(blob=image) for image in images])
        np.testing.assert_allclose(streamed.embeddings, ours.result(), atol=1e-5)
    assert small.metric("twinlens_errors_total", code="overloaded") > refused


def test_expired_work_is_dropped(small):
    def encoded():
        return small.metric("twinlens_batch_size_sum", kind="image")

    before = encoded()
    with Client(small.grpc, batch_size=100, timeout=0.3) as client, pytest.raises(ServiceError) as caught:
        client.encode([png(number) for number in range(100)])
    assert caught.value.code is Code.TIMEOUT
    eventually(lambda: not small.metric("twinlens_admitted_ratio"))
    with Client(small.grpc) as client:
        client.encode(png(1))
    assert encoded() - before < 60


def test_batches_form_across_requests(small):
    def measure(part):
        return small.metric(f"twinlens_batch_size_{part}", kind="text")

    items, batches = measure("sum"), measure("count")
    with Client(small.grpc) as client, ThreadPoolExecutor(16) as threads:
        list(threads.map(client.encode, [f"one text a request, {number}" for number in range(64)]))
    assert measure("sum") - items == 64
    assert measure("count") - batches < 40
