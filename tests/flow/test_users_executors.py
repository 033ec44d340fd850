"""A user's own executors under `twinlens serve`, and ours under Jina's own runtime."""

import json
import subprocess
import sys

import clip_client
import grpc
import numpy as np
import pytest
from docarray import Document

from tests.fixtures.servers import as_documents, environment, eventually, png, request_of, send, write_flow
from twinlens import Client

# Its class has the name of one of ours.
RENAME = """
from jina import Executor, requests

class Index(Executor):
    @requests
    def rename(self, docs, **kwargs):
        for doc in docs:
            if doc.text:
                doc.text = doc.text.replace("kitty", "cat")
"""


@pytest.fixture(scope="module")
def store(serving, tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    (folder / "rename.py").write_text(RENAME)
    first = {"name": "rename", "uses": {"jtype": "Index", "py_modules": ["rename.py"]}}
    between = {"name": "check", "uses": "tests.flow.executors.NeedsTensors"}
    last = {
        "name": "store",
        "uses": "tests.flow.executors.Indexer",
        "uses_with": {"limit": "${{ ENV.LIMIT }}"},
    }
    flow = write_flow(folder, extra=[(0, first), (3, between), (6, last)])
    with serving(flow, "--stall-timeout=4", LIMIT="1") as server:
        yield server


def call(server, endpoint, *docs, **parameters):
    return send(server.grpc, request_of(docs, endpoint, **parameters))


def stored_ids(server):
    return list(call(server, "/list").parameters["__results__"]["store/rep-0"]["ids"])


def test_executors_before_and_after_ours(store, client):
    stock = clip_client.Client(store.grpc)
    np.testing.assert_allclose(stock.encode(["a kitty"])[0], client.encode("a cat"), atol=1e-5)
    stock.index([Document(text=text) for text in ("a tree", "a cat", "a house")])
    assert stock.search(["a kitty"])[0].matches.texts == ["a cat"]

    call(store, "/index", Document(blob=png(1)))
    assert as_documents(call(store, "/search", Document(blob=png(1))))[0].matches[0].blob == png(1)


def test_a_document_may_bring_its_own_vector_or_only_an_id(store, client):
    call(store, "/index", Document(id="boat", text="a boat"))
    (query,) = as_documents(call(store, "/search", Document(embedding=client.encode("a boat"))))
    assert query.matches[0].id == "boat"
    call(store, "/delete", Document(id="boat"))
    assert "boat" not in stored_ids(store)


def test_failed_items_never_reach_an_executor_and_come_back_in_their_places(store):
    chunks = [Document(id="bad chunk", blob=b"junk"), Document(id="good chunk", text="b")]
    docs = [Document(id="bad", blob=b"junk"), Document(id="good", blob=png(2), chunks=chunks)]
    reply = as_documents(call(store, "/index", *docs, item_errors=True, access_paths="@r,c"))
    errors = {doc.id: "error" in doc.tags.get("twinlens", {}) for doc in reply["@r,c"]}
    assert list(errors.items()) == [
        ("bad", True),
        ("good", False),
        ("bad chunk", True),
        ("good chunk", False),
    ]
    assert errors.keys() & stored_ids(store) == {"good", "good chunk"}


def test_an_error_that_a_client_sends_back_does_not_take_a_document_past_an_executor(store, client):
    stale = Document(text="a kitty", tags={"twinlens": {"error": "earlier", "code": "timeout"}})
    (doc,) = as_documents(call(store, "/encode", stale))
    np.testing.assert_allclose(doc.embedding, client.encode("a cat"), atol=1e-5)


def test_an_exceptions_message_reaches_the_log_and_not_the_caller(store):
    with pytest.raises(grpc.RpcError) as caught:
        call(store, "/fail", Document(text="the table is locked"))
    assert caught.value.details() == "store failed with ValueError"
    assert "ValueError: the table is locked" in store.log and "executors.py" in store.log


def test_an_executor_that_hangs_is_replaced_even_if_its_caller_has_gone(store):
    with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
        send(store.grpc, request_of([], "/hang"), timeout=1)
    with Client(store.grpc, timeout=60) as other:
        assert other.encode("another caller").shape == (64,)
    eventually(lambda: store.get("/readyz")[0] == 503)
    eventually(lambda: "store/rep-0 stopped (a call has had no answer for 4 s)" in store.log)
    assert stored_ids(store) == []


STOCK_RUN = """
import json, sys
from twinlens.executors import Encode, Preprocess, Rank, Split
from jina import Document, Flow, requests
from jina.orchestrate.orchestrator import BaseOrchestrator
BaseOrchestrator.address_public = BaseOrchestrator.address_private = "127.0.0.1"

class Telling(Encode):
    @requests(on="/device")
    def device(self, docs, **kwargs):
        docs[0].chunks[0].tags["device"] = self.stage.status()["device"]

out, model, cache = sys.argv[1:]
given = {"model": model, "cache_dir": cache}
flow = Flow(host="127.0.0.1", quiet=True).add(uses=Split, host="127.0.0.1")
flow = flow.add(uses=Preprocess, uses_with=given, host="127.0.0.1")
backends = {"backend": ["openvino:CPU", "onnxruntime:cpu"], "precision": "fp32"}
flow = flow.add(uses=Telling, uses_with=given | backends, replicas=2, host="127.0.0.1")
with flow.add(uses=Rank, host="127.0.0.1") as flow:
    matches = [Document(text="tree"), Document(text="a cat")]
    (doc,) = flow.post("/rank", Document(blob=sys.stdin.buffer.read(), matches=matches))
    devices = {flow.post("/device", Document())[0].tags["device"] for _ in range(4)}
sigmoids = {match.text: match.scores["clip_score_sigmoid"].value for match in doc.matches}
json.dump([sigmoids, sorted(devices)], open(out, "w"))
"""


def test_under_jinas_own_runtime_ours_take_arguments_and_replicas_pin_their_own_back_ends(
    client, tiny_siglip2, cache_dir, tmp_path
):
    command = [sys.executable, "-c", STOCK_RUN, tmp_path / "out", tiny_siglip2, cache_dir]
    run = subprocess.run(
        command, input=png(1), env=environment(), check=True, timeout=120, stdout=subprocess.PIPE
    )
    assert b"given arguments" not in run.stdout
    sigmoids, devices = json.loads((tmp_path / "out").read_text())
    expected = {match.candidate: match.sigmoid for match in client.rank(png(1), ["tree", "a cat"])}
    assert sigmoids == pytest.approx(expected, abs=1e-4)
    assert devices == ["onnxruntime:cpu fp32", "openvino:CPU fp32"]
