"""Who may call, how much, and what they are told when they may not."""

import asyncio
import json
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager

import httpx
import numpy as np
import openai
import pytest
from starlette.requests import Request

from tests.fixtures.servers import eventually, png
from tests.gateway.http.executors import HOLD
from tests.gateway.http.support import KEY, b64, data_uri, refusal
from twinlens.gateway.admission import Admission
from twinlens.gateway.connections import Connections
from twinlens.gateway.http import bodies
from twinlens.gateway.http.replies import error_reply
from twinlens.pipeline.settings import Limits
from twinlens.wire.errors import Code, ServiceError

A_CAT = {"input": "a cat"}


@contextmanager
def posting(server, headers, body=b""):
    """A request on a bare socket, which need not be finished or waited for."""
    url = httpx.URL(server.http)
    with socket.create_connection((url.host, url.port), timeout=60) as connection:
        lines = ["POST /v1/embeddings HTTP/1.1", "Host: localhost", *headers, "", ""]
        connection.sendall("\r\n".join(lines).encode() + body)
        yield connection


@contextmanager
def filled(server, client):
    """Two large requests leave less room than one item takes on this server."""
    body = json.dumps({"input": [HOLD] * 100}).encode()
    with ExitStack() as held:
        for _ in range(2):
            held.enter_context(
                posting(server, [f"Authorization: {KEY}", f"Content-Length: {len(body)}"], body)
            )
        eventually(lambda: admitted(client) > 0.7)
        yield


def admitted(client):
    lines = client.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith("twinlens_admitted_ratio"))


def test_the_key_guards_every_described_route_but_health(strict_server):
    with httpx.Client(base_url=strict_server.http) as anonymous:
        for path, methods in anonymous.get("/openapi.json").json()["paths"].items():
            reply = anonymous.request(*methods, path)
            assert reply.status_code == (200 if path in ("/readyz", "/livez") else 401), path
        assert [anonymous.get(path).status_code for path in ("/", "/docs", "/static/page.js")] == [200] * 3
        assert "API key" in refusal(anonymous.get("/static/other"), 401)


def test_the_key_is_taken_with_or_without_bearer(strict, strict_server):
    assert strict.post("/v1/embeddings", json=A_CAT).status_code == 200
    assert strict.post("/v1/embeddings", json=A_CAT, headers={"Authorization": KEY}).status_code == 200
    with pytest.raises(openai.AuthenticationError, match="missing or wrong"):
        openai.OpenAI(base_url=f"{strict_server.http}/v1", api_key="wrong").models.list()


@pytest.mark.parametrize(("key", "status"), [("wrong", b"401"), (KEY, b"413")])
def test_the_key_and_the_length_are_checked_before_the_body_is_sent(strict_server, key, status):
    with posting(strict_server, [f"Authorization: {key}", "Content-Length: 300001"]) as connection:
        assert connection.recv(100).split()[1] == status


def test_a_chunked_body_is_capped_as_it_arrives(strict, strict_server):
    assert (
        strict.post("/v1/embeddings", content=iter([b'{"input":', b" " * 200_000, b'"a"}'])).status_code
        == 200
    )
    unfinished = b"%x\r\n%b\r\n" % (1000, b" " * 1000) * 301
    with posting(
        strict_server, [f"Authorization: {KEY}", "Transfer-Encoding: chunked"], unfinished
    ) as connection:
        assert connection.recv(100).split()[1] == b"413"


def test_too_many_values_items_and_parts_are_refused(strict):
    assert "12,800 values" in refusal(strict.post("/v1/embeddings", json={**A_CAT, "x": [{}] * 20_000}), 413)
    assert "max_items" in refusal(strict.post("/v1/embeddings", json={"input": ["a"] * 101}), 413)
    assert "Too many files" in refusal(strict.post("/rank", files=[("candidates", b"a")] * 101), 400)


def test_a_full_server_says_when_to_retry_and_a_client_that_leaves_frees_it(strict, strict_server):
    with filled(strict_server, strict):
        for path, body in {"/v1/embeddings": A_CAT, "/post": {"data": [{"text": "a"}]}}.items():
            reply = strict.post(path, json=body)
            assert "full" in refusal(reply, 429)
            assert reply.headers["Retry-After"] == "1"
    eventually(lambda: admitted(strict) == 0)
    assert strict.post("/v1/embeddings", json=A_CAT).status_code == 200


def test_jinas_client_is_slowed_and_not_refused(strict, strict_server):
    """Together these bodies are several times what the server holds at once."""
    docs = [{"blob": b64(png(1) + bytes(100_000))}]
    bodies = [{"header": {"request_id": "r"}, "data": each} for each in [[{"text": "a"}], *[docs] * 15]]
    with ThreadPoolExecutor(len(bodies)) as threads:
        with filled(strict_server, strict):
            text, *images = [threads.submit(strict.post, "/post", json=body) for body in bodies]
            wait(images)
            assert not text.done()
        assert {call.result().status_code for call in (text, *images)} == {200}


def test_an_unavailable_server_says_when_to_retry():
    reply = error_reply(ServiceError(Code.UNAVAILABLE, "no replica"))
    assert (reply.status_code, reply.headers["Retry-After"]) == (503, "1")


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://example.invalid"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "example.invalid", "Origin": "http://example.invalid", "Sec-Fetch-Site": "same-origin"},
        {"Host": "127.0.0.1.example.invalid"},
    ],
)
def test_other_sites_cannot_use_a_server_without_a_key(web, headers):
    refusal(web.post("/v1/embeddings", json=A_CAT, headers=headers), 403)
    refusal(web.get("/v1/models", headers=headers), 403)


@pytest.mark.parametrize("host", ["localhost:8000", "LOCALHOST", "[::1]:51001", "127.0.0.1"])
def test_the_servers_own_page_can_under_any_local_name(web, host):
    assert web.get("/v1/models", headers={"Host": host, "Origin": f"http://{host}"}).status_code == 200


def test_a_server_with_a_key_answers_to_any_name(strict):
    assert strict.get("/v1/models", headers={"Host": "example.invalid"}).status_code == 200


@pytest.mark.parametrize(
    ("body", "content_type", "cause"),
    [
        (b"", "", "not JSON"),
        (b"private", "", "not JSON"),
        (b'{"query": "private \xff"}', "", "UTF-8"),
        (b"[" * 100_000, "", "nested too deeply"),
        (b'["private"]', "", "JSON object"),
        (b'{"query": "private"}', "", "candidates: Field required"),
        (b'{"query": "a", "candidates": [], "top_k": "private"}', "", "top_k: "),
        (b"private", "multipart/form-data", "boundary"),
        (b"private", "multipart/form-data; boundary=b", "cannot read the form"),
        (
            b'--b\r\nContent-Disposition: form-data; name="query"\r\n\r\nprivate',
            "multipart/form-data; boundary=b",
            "form",
        ),
    ],
    ids=range(10),
)
def test_a_malformed_body_is_neither_quoted_nor_logged(web, server, body, content_type, cause):
    log = server.log
    message = refusal(web.post("/rank", content=body, headers={"Content-Type": content_type}), 400)
    assert cause in message
    assert "private" not in message
    assert server.log == log


def test_unknown_routes_and_wrong_methods_have_the_common_shape(web):
    assert "/docs" in refusal(web.post("/v1/embedding"), 404)
    reply = web.get("/v1/embeddings")
    assert "POST" in refusal(reply, 405)
    assert reply.headers["Allow"] == "POST"


def test_the_described_examples_work_and_give_the_described_fields(web):
    api = web.get("/openapi.json").json()
    posts = {path: methods["post"] for path, methods in api["paths"].items() if "post" in methods}
    assert len(posts) == 9
    for path, operation in posts.items():
        reply = web.post(path, json=operation["requestBody"]["content"]["application/json"]["example"])
        name = operation["responses"]["200"]["content"]["application/json"]["schema"]["$ref"].split("/")[-1]
        assert reply.json().keys() == api["components"]["schemas"][name]["properties"].keys()


def arriving(chunks, headers):
    """A request whose body is what is put on the queue `chunks`, up to an empty chunk."""

    async def receive():
        chunk = await chunks.get()
        return {"type": "http.request", "body": chunk, "more_body": bool(chunk)}

    return Request({"type": "http", "headers": [(name, value) for name, value in headers.items()]}, receive)


def queue_of(*chunks):
    queue = asyncio.Queue()
    for chunk in chunks:
        queue.put_nowait(chunk)
    return queue


def read(request):
    async def run():
        with ExitStack() as held:
            return await bodies.read_body(
                request, Limits(), Admission(Limits(), Connections([])), ("", 0), held
            )

    return asyncio.run(run())


def test_a_stalled_body_is_dropped(monkeypatch):
    monkeypatch.setattr(bodies, "_PATIENCE_SECONDS", 0.05)
    with pytest.raises(ServiceError) as caught:
        read(arriving(queue_of(b" " * 70_000), {b"content-length": b"80000"}))
    assert caught.value.status.http == 408


def test_an_upload_needs_no_disk(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    data = bytes(9 << 20)
    form = httpx.Request("POST", "http://localhost", files={"query": ("big.png", data)})
    headers = {b"content-type": form.headers["content-type"].encode(), b"transfer-encoding": b"chunked"}
    request = arriving(queue_of(form.read(), b""), headers)
    assert read(request).fields == {"query": bodies.Upload("big.png", data)}


def test_deeply_nested_tags_are_refused_without_a_traceback(web, server):
    log = server.log
    body = '{"data": [{"text": "a", "tags": %s1%s}]}' % ('{"a":' * 900, "}" * 900)  # noqa: UP031
    assert "tags" in refusal(web.post("/post", content=body), 400)
    assert server.log == log


@pytest.mark.parametrize("path", ["/v1/embeddings", "/post"])
def test_a_long_reply_is_sent_in_chunks_and_is_whole(web, client, path):
    texts = [f"text {number % 7}" for number in range(1000)]
    reply = web.post(
        path, json={"input": texts} if "v1" in path else {"data": [{"text": text} for text in texts]}
    )
    assert reply.headers["transfer-encoding"] == "chunked"
    np.testing.assert_allclose(
        [each["embedding"] for each in reply.json()["data"]], client.encode(texts), atol=1e-6
    )


@pytest.mark.parametrize(
    "item",
    ["https://h.test/x.jpg?w=640", "/data/x.jpg", b64(png(1)), f"file: a.jpg\n\n{data_uri(1)}"],
    ids=["url", "path", "base64", "llamaindex"],
)
def test_the_name_of_a_picture_is_not_taken_for_words(web, item):
    for path, body in {
        "/v1/embeddings": {"input": [item]},
        "/v2/rerank": {"query": "a", "documents": [item]},
        "/rank": {"query": item, "candidates": ["a"]},
    }.items():
        message = refusal(web.post(path, json=body), 400)
        assert '{"image": ...}' in message and '{"text": ...}' in message
    assert web.post("/v1/embeddings", json={"input": [{"text": item}, "node.js"]}).status_code == 200
