"""Whatever one caller does, another is served. `benchmarks soak` has the waits and the memory."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import grpc
import httpx
import psutil
import pytest
from benchmarks import heavy_callers

from tests.fixtures.servers import CHECKOUT, eventually, png, request_of, send
from twinlens import Client, Url
from twinlens.wire.messages import STREAM_METHOD, UNARY_METHOD, Doc, Request
from twinlens.wire.requests import docs_of

# Read by the server as it starts: few descriptors, and little patience with slow callers.
SITE = """
import resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (512, 512))
if "serve" in sys.orig_argv:
    import twinlens.gateway.admission as admission
    admission._GRACE_SECONDS, admission._TRANSFER_SECONDS = 0.5, 1
"""


@pytest.fixture(scope="module")
def shared(serving, tmp_path_factory):
    (folder := tmp_path_factory.mktemp("site")).joinpath("sitecustomize.py").write_text(SITE)
    with serving(
        "--allow-hosts=127.0.0.1", "--fetch-timeout=100", PYTHONPATH=f"{folder}:{CHECKOUT}"
    ) as server:
        yield server
    assert "Traceback" not in server.log and "File " not in server.log


@pytest.fixture
def other(shared):
    with Client(shared.grpc, timeout=40) as client:
        yield client
    eventually(lambda: not shared.metric("twinlens_admitted_ratio"))


@pytest.mark.parametrize("load", [heavy_callers.unread_replies, heavy_callers.unread_streams])
def test_unread_replies_keep_their_room_until_another_caller_wants_it(shared, other, load):
    def closed():
        return shared.log.count("slow calls")

    before = closed()
    with load(shared):
        eventually(lambda: shared.metric("twinlens_admitted_ratio", kind="text") > 0.7)
        assert other.encode([png(1)]).shape == other.encode(["a cat"]).shape == (1, 64)
        large = {"input": ["b"] * 2000, "encoding_format": "base64"}
        eventually(lambda: httpx.post(f"{shared.http}/v1/embeddings", json=large, timeout=60).is_success)
        eventually(lambda: closed() > before)


def test_silent_connections_are_closed_to_make_room(shared, other):
    with heavy_callers.silent_connections(shared, 400):
        eventually(lambda: "idle connections" in shared.log)
        eventually(lambda: psutil.Process(shared.pids["gateway"]).num_fds() < 256)
        assert shared.get("/livez")[0] == 200
        assert other.encode(png(1)).shape == (64,)


@pytest.mark.parametrize("size", [200_000, 40_000_000])
def test_slow_uploads_do_not_keep_others_out(shared, size):
    with heavy_callers.slow_uploads(shared):
        form = {"query": ("photo.png", png(1) + bytes(size)), "candidates": (None, "a")}
        assert httpx.post(f"{shared.http}/rank", files=form, timeout=40).status_code == 200


def test_a_silent_host_holds_up_no_files_and_no_other_hosts_photo(shared, other):
    with heavy_callers.silent_urls(shared, 1000):
        eventually(lambda: shared.metric("twinlens_queue_depth", stage="gateway", kind="image"))
        assert len(other.encode([png(number) for number in range(40)])) == 40
        assert other.encode(Url(f"{shared.http}/static/samples/cat.jpg")).shape == (64,)


def test_only_two_large_images_are_fetched_at_once(shared, other):
    """The host sends the start of each. A fetch that has room reads on, and the others leave it unread."""

    def is_read(connection):
        connection.recv(4096)
        connection.settimeout(3)
        try:
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 120000000\r\n\r\n" + bytes(30_000_000))
        except TimeoutError:
            return False
        return True

    with socket.create_server(("127.0.0.1", 0)) as host, ThreadPoolExecutor(4) as threads:
        urls = [Url(f"http://127.0.0.1:{host.getsockname()[1]}/{number}") for number in range(4)]
        with heavy_callers.calling(shared, urls):
            connections = [host.accept()[0] for _ in urls]
            assert sum(threads.map(is_read, connections)) == 2


def test_a_large_stream_is_served_while_single_calls_keep_coming(serving):
    """Each single call waits for a silent host, so there is no moment when none holds room."""

    def call():
        with suppress(grpc.RpcError):
            send(
                server.grpc,
                request_of([Doc(uri=f"http://127.0.0.1:{host.getsockname()[1]}/{n}") for n in range(4)]),
            )

    large = request_of([Doc(blob=png(1)) for _ in range(16)]).SerializeToString()
    with (
        socket.create_server(("127.0.0.1", 0)) as host,
        serving("--max-items-in-flight=16", "--allow-hosts=127.0.0.1", "--fetch-timeout=1") as server,
        ExitStack() as callers,
        grpc.insecure_channel(server.grpc.removeprefix("grpc://")) as channel,
    ):
        for _ in range(6):
            callers.enter_context(heavy_callers.repeating(call, pause=0.02))
            time.sleep(0.25)  # so that their calls do not end together
        eventually(lambda: server.metric("twinlens_errors_total", code="overloaded"))
        stream = channel.stream_stream(STREAM_METHOD, response_deserializer=Request.FromString)
        replies = stream(iter([large] * 2), timeout=30)
        assert [sum(doc.HasField("embedding") for doc in docs_of(reply)) for reply in replies] == [16, 16]


@pytest.mark.parametrize("method", [UNARY_METHOD, STREAM_METHOD])
def test_a_caller_that_hangs_up_leaves_no_traceback(shared, other, method):
    data = request_of([Doc(text="a")] * 16_384).SerializeToString()
    with grpc.insecure_channel(shared.grpc.removeprefix("grpc://"), [("grpc.http2.bdp_probe", 0)]) as channel:
        call = channel.stream_stream(method)(iter([data] * (1 + (method == STREAM_METHOD))))
        call.initial_metadata()
    body = json.dumps({"input": ["a"] * 16_384}).encode()
    with heavy_callers.post(shared, f"Content-Length: {len(body)}", body) as connection:
        connection.recv(10)
    eventually(lambda: not shared.metric("twinlens_admitted_ratio"))
    assert "failed with" not in shared.log and "Traceback" not in shared.log
