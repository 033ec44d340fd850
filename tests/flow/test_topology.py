"""Flows as users write them, and mistakes in setting one up."""

import os
import re
import shutil
import signal
import socket
from collections import Counter
from contextlib import ExitStack

import numpy as np
import pytest

from tests.fixtures.servers import (
    CHECKOUT,
    eventually,
    png,
    run_twinlens,
    write_flow,
)
from twinlens import Client, ItemErrors
from twinlens.runtime.ports import reserve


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


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (
            {"extra": [(4, {"name": "store", "uses": "tests.flow.executors.Indexer"})]},
            "store/rep-0 did not start: TypeError",
        ),
        ({"rank": {"uses": "mine/config.yml"}}, "rank/rep-0 did not start: its own @requests"),
    ],
)
def test_an_executor_that_cannot_load(model_flags, tmp_path, changes, cause):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/config.yml").write_text("jtype: Mine\npy_modules: [mine.py]")
    (tmp_path / "mine/mine.py").write_text(
        "import jina, twinlens.executors\n"
        "class Mine(twinlens.executors.Rank):\n"
        "    @jina.requests(on='/rank')\n"
        "    def mine(self, **_): pass"
    )
    flow = write_flow(tmp_path, **changes)
    run = run_twinlens("serve", flow, *model_flags, "--port=0", "--http-port=0")
    assert run.returncode == 1
    assert run.stderr.splitlines()[-1].startswith(f"twinlens: {cause}")


def test_a_large_machine_gets_more_processes_except_where_the_user_gave_a_number(serving, tmp_path):
    flow = write_flow(tmp_path, split={"replicas": 2}, preprocess={"replicas": 1})
    with serving(flow, "--threads=50") as server, Client(server.grpc) as client:
        assert Counter(name.partition("/")[0] for name in server.pids) == {
            "gateway": 2, "split": 2, "preprocess": 1, "encode": 1, "rank": 1
        }  # fmt: skip
        assert client.encode(png(1)).shape == (64,)


def test_encode_replicas_elsewhere_join_a_flow_and_it_outlives_them(serving, client, tmp_path):
    images = [png(number) for number in range(64)]
    with ExitStack() as far_machine:
        far = far_machine.enter_context(serving("--stage=encode", "--backend=openvino:CPU"))
        host, port = far.grpc.removeprefix("grpc://").split(":")
        entry = {
            "name": "far",
            "uses": "twinlens.executors.Encode",
            "external": True,
            "host": host,
            "port": port,
        }
        with serving(write_flow(tmp_path, extra=[(3, entry)])) as server, Client(server.grpc) as joined:
            eventually(lambda: server.metric("twinlens_ready_replicas", of="encode") == 2)
            np.testing.assert_allclose(joined.encode(images), client.encode(images), atol=1e-4)
            assert 0 < far.metric("twinlens_items_total") < len(images)
            far_machine.close()
            np.testing.assert_allclose(joined.encode(images), client.encode(images), atol=1e-4)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
def test_pixels_go_straight_to_encode_replicas_elsewhere_and_losing_one_costs_nothing(
    serving, client, tmp_path, how
):
    with ExitStack() as machines:
        first, second, decoding = (
            machines.enter_context(serving(f"--stage={stage}", TWINLENS_API_KEY="k"))
            for stage in ("encode", "encode", "preprocess")
        )

        def at(*stages):
            ports = [int(each.grpc.rpartition(":")[2]) for each in stages]
            return {"external": True, "host": "127.0.0.1", "port": ports}

        def forwarded():
            return float(
                re.search(r"\ntwinlens_forwarded_total.* (\S+)", decoding.get("/metrics", "k")[1])[1]
            )

        def encode():
            np.testing.assert_allclose(far.encode(images), expected, atol=1e-5)
            return forwarded()

        flow, images = (
            write_flow(tmp_path, preprocess=at(decoding), encode=at(first, second)),
            [*map(png, range(96))],
        )
        server, expected = machines.enter_context(serving(flow, TWINLENS_API_KEY="k")), client.encode(images)
        far = machines.enter_context(Client(server.grpc, api_key="k"))
        eventually(lambda: encode() > 20)
        stream, before = far.stream(images * 5), forwarded()
        head = next(stream)
        os.kill(first.pids["encode/rep-0"], how)
        np.testing.assert_allclose([each.vector for each in (head, *stream)], [*expected] * 5, atol=1e-5)
        assert encode() > before
        if how == signal.SIGSTOP:
            os.kill(first.pids["encode/rep-0"], signal.SIGCONT)


def test_a_key_from_a_template_is_the_variables_value(serving, tmp_path):
    with serving(write_flow(tmp_path, settings={"api_key": "${{ ENV.KEY }}"}), KEY="sesame") as server:
        assert [server.get("/v1/models", key)[0] for key in ("sesame", "${{ ENV.KEY }}")] == [200, 401]


def test_a_replica_restarts_on_the_model_that_it_had_when_its_checkpoint_is_overwritten(
    serving, tiny_siglip2, tiny_clip, tmp_path
):
    folder = shutil.copytree(tiny_siglip2, tmp_path / "model")
    with (
        serving(f"--model={folder}", "--restart-wait=20") as server,
        Client(server.grpc, retry_for=0) as client,
    ):
        before = client.encode(png(1))
        shutil.copytree(tiny_clip, folder, dirs_exist_ok=True)
        for name in ("preprocess/rep-0", "encode/rep-0"):
            os.kill(server.pids[name], signal.SIGKILL)
        np.testing.assert_allclose(client.encode(png(1)), before, atol=1e-6)
