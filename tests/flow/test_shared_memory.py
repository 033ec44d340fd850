"""Files that stay in a client's memory, and pixels that stay in the gateway's, on a real Flow."""

import os
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest

from tests.fixtures.checkpoints import reference_image_vectors
from tests.fixtures.servers import picture, png, request_of, send, write_flow
from twinlens import Client
from twinlens.wire.messages import Doc
from twinlens.wire.shared_memory import Segment, Span, can_share

pytestmark = pytest.mark.skipif(not can_share(), reason="needs Linux")


def segments_of(pid):
    return [each for each in Path(f"/proc/{pid}/fd").iterdir() if "memfd" in str(each.resolve())]


def written_by(pid):
    """Linux counts here what is written to a file, and not what gRPC sends."""
    return psutil.Process(pid).io_counters().write_chars


@pytest.mark.parametrize("is_local", [True, False])
def test_a_file_is_copied_into_shared_memory_once_which_is_then_given_up(server, client, is_local):
    client.transport.shares_memory = is_local
    expected, pids = client.encode(np.asarray(picture(1))), (os.getpid(), server.pids["gateway"])
    before, own = [written_by(pid) for pid in pids], segments_of(os.getpid())
    np.testing.assert_allclose(client.encode(png(1) + bytes(50_000_000)), expected, atol=1e-5)
    copies = [(written_by(pid) - then) // 50_000_000 for pid, then in zip(pids, before, strict=True)]
    assert copies == [is_local, not is_local]
    assert len(segments_of(pids[0])) == len(own) and not segments_of(pids[1])


def test_memory_that_is_used_again_gives_each_file_its_own_vector(server, tiny_siglip2):
    seeds = np.random.default_rng(0).integers(0, 40, 300).tolist()
    with Client(server.grpc, batch_size=7) as client:
        client.info()
        vectors = client.encode(png(seed) + bytes(seed * 1000) for seed in seeds)
    expected = reference_image_vectors(tiny_siglip2, [picture(seed) for seed in range(40)])
    np.testing.assert_allclose(vectors, np.array(expected)[seeds], atol=1e-4)


def test_equal_files_in_a_request_are_encoded_once(server, client):
    def encoded():
        return server.metric("twinlens_items_total", stage="encode", kind="image")

    client.info()
    before, files = encoded(), [png(seed).ljust(9000, b"\0") for seed in (1, 2, 1, 1)]
    vectors = client.encode(files)
    assert (encoded() - before, len(np.unique(vectors, axis=0))) == (2, 2)


def test_a_client_whose_memory_the_server_cannot_see_sends_its_files(client, monkeypatch):
    """As with a server in a container, or at the other end of a tunnel."""
    files, as_written = [png(seed) for seed in range(200)], Span.__str__
    expected = client.encode(files)
    monkeypatch.setattr(Span, "__str__", lambda span: as_written(span._replace(secret="0" * 32)))
    np.testing.assert_allclose(client.encode(files), expected, atol=1e-5)
    assert not client.transport.shares_memory


def test_a_reference_cannot_lead_to_a_file_nor_past_the_limit_on_bytes(server, tmp_path):
    (tmp_path / "private.png").write_bytes(png(1))
    span = (_segment := Segment()).add(png(1))
    with (tmp_path / "private.png").open("rb") as file:
        for forged, status in (
            (span._replace(path=f"/proc/{os.getpid()}/fd/{file.fileno()}"), "PERMISSION_DENIED"),
            (span._replace(length=10**9), "OUT_OF_RANGE"),
        ):
            with pytest.raises(grpc.RpcError) as caught:
                send(server.grpc, request_of([Doc(uri=str(forged))]))
            assert caught.value.code().name == status


def test_a_subclass_of_encode_finds_the_pixels_in_its_items(serving, client, tmp_path):
    flow = write_flow(tmp_path, encode={"uses": "tests.flow.executors.InvertingEncode"})
    plain = picture(1, (32, 32))
    with serving(flow) as server, Client(server.grpc) as inverting:
        np.testing.assert_allclose(inverting.encode(plain), client.encode(255 - np.asarray(plain)), atol=1e-5)
