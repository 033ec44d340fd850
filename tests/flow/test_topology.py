"""Flows as users write them, and mistakes in setting one up."""

import socket
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack

import clip_client
import grpc
import numpy as np
import pytest
from docarray import Document

from tests.fixtures.servers import (
    CHECKOUT,
    environment,
    eventually,
    png,
    request_of,
    run_twinlens,
    send,
    write_flow,
)
from twinlens import Client, ItemErrors, ServiceError
from twinlens.backends import parse_backend
from twinlens.pipeline.topology import FLOWS, load_topology
from twinlens.runtime.ports import reserve
from twinlens.runtime.sizing import process_counts
from twinlens.wire.requests import docs_of

RENAME = """
from jina import Executor, requests

class Rename(Executor):
    @requests
    def rename(self, docs, **kwargs):
        for doc in docs:
            if doc.text:
                doc.text = doc.text.replace("kitty", "cat")
"""


def test_users_executors_before_and_after_ours(serving, client, tmp_path):
    (tmp_path / "rename.py").write_text(RENAME)
    first = {"name": "rename", "uses": "Rename", "py_modules": ["rename.py"]}
    last = {"name": "store", "uses": "tests.flow.executors.Indexer", "uses_with": {"limit": 1}}
    with serving(write_flow(tmp_path, extra=[(0, first), (5, last)])) as server:
        stock = clip_client.Client(server.grpc)
        np.testing.assert_allclose(stock.encode(["a kitty"])[0], client.encode("a cat"), atol=1e-5)
        stock.index([Document(text=text) for text in ("a tree", "a cat", "a house")])
        assert stock.search(["a kitty"])[0].matches.texts == ["a cat"]

        send(server.grpc, request_of([Document(blob=png(1))], "/index"))
        assert docs_of(send(server.grpc, request_of([Document(blob=png(1))], "/search")))[0].matches[
            0
        ].blob == png(1)

        with pytest.raises(grpc.RpcError) as caught:
            send(server.grpc, request_of([Document(text="private words")], "/fail"))
        assert caught.value.details() == "store failed with ValueError"
        assert "executors.py" in server.log
        assert "private words" not in server.log


def test_mixed_back_ends_give_the_same_vectors_and_share_the_work(serving, client):
    images = [png(number) for number in range(200)]
    with serving("--backend=openvino:CPU,onnxruntime:cpu") as server, Client(server.grpc) as mixed:
        assert server.devices == ["openvino:CPU fp32", "onnxruntime:cpu fp32"]
        np.testing.assert_allclose(mixed.encode(images), client.encode(images), atol=1e-4)
        assert all(server.metric("twinlens_items_total", replica=f"encode/rep-{n}") for n in range(2))


def test_one_tower_refuses_the_other_kind(serving):
    with serving("--towers=text") as server, Client(server.grpc) as client:
        with pytest.raises(ItemErrors, match="encodes only texts") as caught:
            client.encode(["a cat", png(1)])
        assert list(caught.value.vectors) == [0]


def test_stages_that_run_apart_must_be_the_right_ones(serving, client):
    """Each stage on a loopback address of its own, as pods are in a cluster."""
    with reserve("127.0.0.1", 0) as holder:
        port = holder.getsockname()[1]
    resolver = CHECKOUT / "tests/flow/resolver"

    def stage(name, number, *flags):
        return serving(f"--stage={name}", f"--host=127.0.0.{number}", f"--port={port}", *flags)

    with ExitStack() as running:
        for name, number in (("split", 2), ("preprocess", 3), ("rank", 5)):
            running.enter_context(stage(name, number))
        flags = "--stage=gateway", f"--stage-address={{stage}}.test:{port}"
        gateway = running.enter_context(serving(*flags, PYTHONPATH=str(resolver)))
        with stage("encode", 4, "--resize=crop"):
            eventually(lambda: "fingerprint" in gateway.get("/readyz")[1])
        with stage("rank", 4):
            eventually(lambda: "belongs to rank" in gateway.get("/readyz")[1])
        with stage("encode", 4) as encode, Client(gateway.grpc) as apart:
            np.testing.assert_allclose(apart.encode(png(1)), client.encode(png(1)), atol=1e-5)
            assert encode.metric("twinlens_items_total", stage="encode") == 1


STOCK_RUN = """
import sys, twinlens.executors
from jina import Document, Flow
from jina.orchestrate.orchestrator import BaseOrchestrator
BaseOrchestrator.address_public = BaseOrchestrator.address_private = "127.0.0.1"

flow = Flow(host="127.0.0.1", quiet=True)
for name in ("Split", "Preprocess", "Encode", "Rank"):
    flow = flow.add(uses=getattr(twinlens.executors, name), host="127.0.0.1")
with flow:
    (doc,) = flow.post("/rank", Document(text="a cat", matches=[Document(text="tree"), Document(text="a cat")]))
print(doc.matches.texts, round(doc.matches[0].scores["clip_score_cosine"].value, 3), file=open(sys.argv[1], "w"))
"""


def test_the_executors_also_run_under_jinas_own_runtime(tiny_siglip2, cache_dir, tmp_path):
    variables = environment(
        TWINLENS_MODEL=str(tiny_siglip2),
        TWINLENS_CACHE_DIR=str(cache_dir),
        TWINLENS_BACKEND="onnxruntime:cpu",
    )
    subprocess.run(
        [sys.executable, "-c", STOCK_RUN, tmp_path / "out"], env=variables, check=True, timeout=120
    )
    assert (tmp_path / "out").read_text() == "['a cat', 'tree'] 1.0\n"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--host=0.0.0.0"], "needs TWINLENS_API_KEY"),
        (["--model=./no/such/folder"], "no/such/folder"),
        (["--backend=onnxruntime:cuda:7"], "cuda"),
        (["--backend=openvino:NPU"], "NPU"),
        (["--backend=opnvino"], "opnvino"),
        (["--tls-cert=/no.pem", "--tls-key=/no.key"], "/no.pem"),
        (["--precision=int3"], "precision"),
    ],
)
def test_a_mistake_is_one_line_and_a_failed_exit(model_flags, server, flags, cause):
    run = run_twinlens("serve", *model_flags, "--port=0", "--http-port=0", *flags)
    (line,) = run.stderr.splitlines()
    assert (run.returncode, run.stdout) == (1, "")
    assert cause in line


@pytest.mark.parametrize("owner", ["twinlens", "a twinlens that is starting", "another program"])
def test_a_port_in_use(model_flags, server, owner):
    with socket.create_server(("127.0.0.1", 0)) if "another" in owner else reserve("127.0.0.1", 0) as other:
        port = server.grpc.rpartition(":")[2] if owner == "twinlens" else other.getsockname()[1]
        run = run_twinlens("serve", *model_flags, f"--port={port}", "--http-port=0")
    assert (run.returncode, run.stderr) == (
        1,
        f"twinlens: cannot listen on 127.0.0.1:{port}: Address already in use\n",
    )


def test_an_executor_that_cannot_load(model_flags, tmp_path):
    flow = write_flow(tmp_path, extra=[(4, {"name": "store", "uses": "tests.flow.executors.Indexer"})])
    run = run_twinlens("serve", flow, *model_flags, "--port=0", "--http-port=0")
    assert run.returncode == 1
    assert run.stderr.splitlines()[-1].startswith("twinlens: store/rep-0 did not start: TypeError")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"settings": {"precison": "int8"}}, "unknown setting 'precison': did you mean 'precision'"),
        ({"encode": {"replica": 2}}, "did you mean 'replicas'"),
        ({"encode": {"when": {}}}, "unknown key in executor 3 'when'"),
        ({"encode": {"replicas": 0}}, "executor 3, replicas"),
        ({"encode": {"uses_with": {"model": "x"}}}, "under the Flow's `with`"),
        ({"rank": {"name": "ranker"}}, "in that order"),
        ({"extra": [(4, {"name": "hub", "uses": "jinahub://Thing"})]}, "must be a local"),
    ],
)
def test_mistakes_in_the_yaml(tmp_path, changes, message):
    with pytest.raises(ServiceError, match=message):
        load_topology(str(write_flow(tmp_path, **changes)), {})


def test_flags_beat_variables_and_variables_beat_the_yaml(tmp_path, monkeypatch):
    flow = write_flow(tmp_path, settings={"port": 1, "http_port": 1, "max_items": 1})
    flow.write_bytes(b"\xef\xbb\xbf" + flow.read_bytes().replace(b"\n", b"\r\n"))
    monkeypatch.setenv("TWINLENS_PORT", "2")
    monkeypatch.setenv("TWINLENS_HTTP_PORT", "2")
    settings = load_topology(str(flow), {"port": "3"}).settings
    assert (settings.port, settings.http_port, settings.max_items) == (3, 2, 1)


def test_threads_are_divided_among_the_replicas_that_use_the_processor(tmp_path):
    flow = write_flow(tmp_path, preprocess={"replicas": 4})
    backends = "openvino:CPU,onnxruntime:cuda:0,onnxruntime:cpu"
    stages = load_topology(str(flow), {"threads": 9, "backend": backends}).stages
    assert [plan.settings.threads for plan in stages["preprocess"]] == [3, 2, 2, 2]
    assert [plan.settings.backend for plan in stages["encode"]] == [(name,) for name in backends.split(",")]
    assert [plan.settings.threads for plan in stages["encode"]][::2] == [5, 4]


@pytest.mark.parametrize(
    ("cores", "backends", "gateways", "stages"),
    [
        (2, ["onnxruntime:cpu"], 1, [1, 1, 1, 1]),
        (16, ["openvino:CPU"], 1, [1, 1, 1, 1]),
        (64, ["openvino:CPU"], 2, [1, 6, 1, 1]),
        (8, ["rknn"], 1, [1, 1, 1, 1]),
        (16, ["torch:cuda:0"], 3, [1, 8, 1, 1]),
        (64, ["onnxruntime:tensorrt:0"], 3, [1, 8, 1, 1]),
        (64, ["torch:cuda:0", "torch:cuda:1"], 6, [1, 16, 2, 1]),
    ],
)
def test_the_default_flow_grows_with_what_its_devices_can_take(cores, backends, gateways, stages):
    topology = load_topology(None, {"threads": cores, "backend": backends})
    sized = topology.sized(process_counts(cores, [*map(parse_backend, backends)]))
    assert (sized.settings.gateways, [*map(len, sized.stages.values())]) == (gateways, stages)


def test_a_large_machine_gets_more_processes_except_where_the_user_gave_a_number(serving, tmp_path):
    flow = write_flow(tmp_path, split={"replicas": 2}, preprocess={"replicas": 1})
    with serving(flow, "--threads=50") as server, Client(server.grpc) as client:
        assert Counter(name.partition("/")[0] for name in server.pids) == {
            "gateway": 2, "split": 2, "preprocess": 1, "encode": 1, "rank": 1
        }  # fmt: skip
        assert client.encode(png(1)).shape == (64,)


def test_laying_out_a_flow_does_not_build_jinas_command_line(monkeypatch):
    built = []
    monkeypatch.setattr("jina_cli.lookup._build_lookup_table", lambda: built.append(None) or ({}, {}))
    assert len(load_topology(None, {}).stages) == 4
    assert not built


@pytest.mark.parametrize("path", sorted(FLOWS.glob("*.yml")), ids=lambda path: path.stem)
def test_shipped_flows_load_by_name(path):
    assert list(load_topology(path.stem, {}).stages) == ["split", "preprocess", "encode", "rank"]
