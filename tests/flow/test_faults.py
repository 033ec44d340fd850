"""Replicas that die, freeze or go wrong, on a real Flow under load."""

import itertools
import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.fixtures.servers import eventually, picture, png, write_flow
from twinlens import Client, ItemErrors, ServiceError

STAGES = ("split", "preprocess", "encode", "rank")
CUED = {"uses": "tests.flow.executors.CuedEncode"}


@contextmanager
def under_load(server):
    """Four callers that never retry. Every answer must be right."""
    items = [png(number) for number in range(6)] + ["a cat", "a dog"]
    done, answers = threading.Event(), []
    with Client(server.grpc, retry_for=0) as client, ThreadPoolExecutor(4) as threads:
        expected = client.encode(items)

        def call():
            while not done.is_set():
                np.testing.assert_allclose(client.encode(items), expected, atol=1e-5)
                answers.append(None)

        def keeps_answering():
            target = len(answers) + 12
            eventually(lambda: len(answers) >= target or any(caller.done() for caller in callers))

        callers = [threads.submit(call) for _ in range(4)]
        try:
            keeps_answering()
            yield keeps_answering
            keeps_answering()
        finally:
            done.set()
        for caller in callers:
            caller.result()


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def grpc_health(server):
    with grpc.insecure_channel(server.grpc.removeprefix("grpc://")) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    return health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status)


@pytest.fixture
def cue(tmp_path):
    def give(server, replica, order):
        (tmp_path / str(server.pids[replica])).write_text(str(order))

    return give


@pytest.fixture(scope="module")
def doubled(serving, tmp_path_factory):
    flow = write_flow(tmp_path_factory.mktemp("flow"), **{stage: {"replicas": 2} for stage in STAGES})
    with serving(flow, "--text-cache=0", "--stall-timeout=8") as server:
        yield server


@pytest.mark.parametrize("stage", STAGES)
def test_a_killed_replica_loses_nothing_and_comes_back(doubled, stage):
    with under_load(doubled):
        os.kill(doubled.pids[f"{stage}/rep-0"], signal.SIGKILL)
        eventually(lambda: f"{stage}/rep-0 stopped (ended by SIGKILL)" in doubled.log)
        eventually(lambda: doubled.metric("twinlens_ready_replicas", of=stage) == 2)


def test_frozen_replicas_of_every_stage_lose_nothing_and_are_replaced(doubled):
    frozen = [doubled.pids[f"{stage}/rep-1"] for stage in STAGES]
    with under_load(doubled):
        for pid in frozen:
            os.kill(pid, signal.SIGSTOP)
        eventually(lambda: all(map(is_gone, frozen)))
        eventually(lambda: doubled.metric("twinlens_ready_replicas") == 8)


def test_requests_wait_for_the_only_replica_to_restart(serving):
    with serving("--text-cache=0") as server, under_load(server) as keeps_answering:
        for stage, how in zip(STAGES, itertools.cycle([signal.SIGKILL, signal.SIGTERM])):
            os.kill(server.pids[f"{stage}/rep-0"], how)
            eventually(lambda stage=stage: f"{stage}/rep-0 stopped" in server.log)
            keeps_answering()


def test_the_client_rides_out_a_killed_gateway(serving):
    with serving() as server, Client(server.grpc) as client:
        before = client.encode(png(1))
        os.kill(server.pids["gateway"], signal.SIGKILL)
        np.testing.assert_allclose(client.encode(png(1)), before)


def test_several_gateways_share_one_clients_work_and_one_may_die(serving):
    items = [png(number) for number in range(96)]
    with serving("--gateways=3") as server, Client(server.grpc, batch_size=1, in_flight=12) as client:
        expected = np.stack([client.encode(item) for item in items])

        def calls_by_gateway():
            name = "twinlens_stage_seconds_count"
            return [server.metric(name, replica=f"gateway/rep-{index}") for index in range(3)]

        # One call at a time keeps to one connection, and whichever gateway is scraped speaks for all.
        for _ in range(4):
            assert sorted(calls_by_gateway()) == [0, 0, len(items)]

        def spreads():
            np.testing.assert_allclose(client.encode(items), expected, atol=1e-5)
            return sorted(calls_by_gateway())[1] > 0

        # All nine connections go to one gateway once in 6,561 runs.
        eventually(spreads)

        stream = client.stream(items)
        first = next(stream)
        os.kill(server.pids[f"gateway/rep-{np.argmax(calls_by_gateway())}"], signal.SIGKILL)
        np.testing.assert_allclose([each.vector for each in (first, *stream)], expected, atol=1e-5)


def test_a_stage_that_cannot_restart_backs_off_and_the_wait_is_bounded(serving, tmp_path):
    flow = write_flow(tmp_path, encode=CUED)
    with (
        serving(flow, "--restart-wait=1", CUES=str(tmp_path)) as server,
        Client(server.grpc, retry_for=0) as client,
    ):
        assert (server.get("/readyz")[0], grpc_health(server)) == (200, "SERVING")
        (tmp_path / "all").write_text("nan")
        os.kill(server.pids["encode/rep-0"], signal.SIGKILL)
        eventually(lambda: "restarting it in 0.4 s" in server.log)

        status, reason = server.get("/readyz")
        assert (status, grpc_health(server), server.get("/livez")[0]) == (503, "NOT_SERVING", 200)
        assert "no encode replica" in reason
        with pytest.raises(ServiceError, match="no encode replica is ready"):
            client.encode(png(1))

        (tmp_path / "all").unlink()
        eventually(lambda: server.get("/readyz")[0] == 200)
        assert client.encode(png(1)).shape == (64,)


@pytest.mark.parametrize("fault", ["nan", "hang"])
def test_a_failing_device_is_reported_and_replaced(serving, tmp_path, cue, fault):
    flow = write_flow(tmp_path, encode=CUED)
    with serving(flow, "--stall-timeout=4", CUES=str(tmp_path)) as server, under_load(server):
        cue(server, "encode/rep-0", fault)
        eventually(lambda: server.get("/readyz")[0] == 503)
        eventually(lambda: "encode/rep-0 stopped" in server.log)
        assert ("not finite" if fault == "nan" else "has not answered") in server.log


def test_an_item_that_overflows_the_device_fails_alone(serving, tmp_path):
    with (
        serving(write_flow(tmp_path, encode=CUED), CUES=str(tmp_path)) as server,
        Client(server.grpc) as client,
    ):
        results = list(client.stream([picture(1), np.zeros((8, 8, 3), np.uint8), picture(2)]))
        assert [each.error is None for each in results] == [True, False, True]
        assert results[1].vector is None
        assert "stopped" not in server.log


def test_an_item_that_crashes_its_replica_fails_alone(serving, tmp_path):
    flow = write_flow(tmp_path, preprocess={"uses": "tests.flow.executors.FragilePreprocess"})
    with serving(flow) as server, under_load(server), Client(server.grpc, retry_for=0) as client:
        with pytest.raises(ItemErrors) as caught:
            client.encode([png(1), b"poison", png(2)])
        assert (list(caught.value.errors), list(caught.value.vectors)) == ([1], [0, 2])


def test_a_replica_that_keeps_being_crashed_is_restarted_without_delay(serving, tmp_path):
    flow = write_flow(tmp_path, preprocess={"uses": "tests.flow.executors.FragilePreprocess"})
    with serving(flow) as server, Client(server.grpc, retry_for=0) as client:
        assert next(client.stream(b"poison")).error
        assert set(re.findall(r"restarting it in (\S+) s", server.log)) == {"0.1"}


def test_an_item_that_hangs_a_stage_fails_alone_and_the_replica_is_replaced(serving, tmp_path):
    flow = write_flow(tmp_path, preprocess={"uses": "tests.flow.executors.FragilePreprocess"})
    with serving(flow, "--stall-timeout=2") as server, Client(server.grpc, retry_for=0, timeout=60) as client:
        results = list(client.stream([png(1), b"hang", png(2)]))
        assert [each.error is None for each in results] == [True, False, True]
        assert "preprocess gave no answer in 2 s" in str(results[1].error)
        assert "preprocess/rep-0 stopped (a call has had no answer" in server.log


def test_a_slow_replica_gets_less_of_the_work(serving, tmp_path, cue):
    flow = write_flow(tmp_path, encode=CUED | {"replicas": 2})
    with serving(flow, CUES=str(tmp_path)) as server, Client(server.grpc) as client:
        cue(server, "encode/rep-0", 0.01)
        cue(server, "encode/rep-1", 0.1)
        client.encode(map(png, range(400)))
        fast, slow = (server.metric("twinlens_items_total", replica=f"encode/rep-{n}") for n in range(2))
    assert 16 < slow < fast / 3


@pytest.mark.parametrize("whom", ["parent", "every process"])
def test_sigterm_drains_and_exits_cleanly(serving, tmp_path, cue, whom):
    flow = write_flow(tmp_path, encode=CUED)
    with serving(flow, CUES=str(tmp_path)) as server, Client(server.grpc, retry_for=0) as client:
        cue(server, "encode/rep-0", 0.1)
        with ThreadPoolExecutor(1) as thread:
            vectors = thread.submit(client.encode, [png(number) for number in range(30)])
            eventually(lambda: server.metric("twinlens_admitted_ratio"))
            for pid in [server.process.pid, *(server.pids.values() if whom == "every process" else ())]:
                os.kill(pid, signal.SIGTERM)
            assert vectors.result().shape == (30, 64)
        assert server.process.wait(60) == 0
        assert all(map(is_gone, server.pids.values()))


def test_killing_the_parent_leaves_no_orphans(serving):
    with serving() as server:
        os.kill(server.pids["encode/rep-0"], signal.SIGSTOP)
        server.process.kill()
        assert eventually(lambda: all(map(is_gone, server.pids.values())))
