import ipaddress
import pickle
import shutil
import subprocess
import sys
from contextlib import suppress

import clip_client
import grpc
import numpy as np
import psutil
import pytest
from docarray import Document

from tests.fixtures.servers import CHECKOUT, environment, png, request_of, send
from twinlens import Client, ServiceError, Url
from twinlens.wire.errors import Code
from twinlens.wire.messages import Doc


def listeners(server):
    """The address that each process listens on."""
    sockets = [each for pid in server.pids.values() for each in psutil.Process(pid).net_connections()]
    return [each.laddr for each in sockets if each.status == psutil.CONN_LISTEN]


def grpc_targets(server):
    return [f"127.0.0.1:{port}" for _, port in listeners(server) if not server.http.endswith(f":{port}")]


def test_every_port_is_on_loopback(server):
    assert len(listeners(server)) == 6
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip, _ in listeners(server))


def test_every_process_refuses_a_pickle(server, tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    request = request_of([])
    request.data.docs_bytes = pickle.dumps(MakesAFile())
    assert len(grpc_targets(server)) == 5
    for target in grpc_targets(server):
        with pytest.raises(grpc.RpcError, match="docs_bytes is refused"):
            send(target, request)
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("method", ["/jina.JinaInfoRPC/_status", "/jina.JinaExecutorRestore/restore"])
def test_no_process_has_jinas_debugging_services(server, method):
    for target in grpc_targets(server):
        with grpc.insecure_channel(target) as channel, pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
            channel.unary_unary(method)(b"")


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_the_server_opens_no_path(server, tmp_path, scheme):
    (tmp_path / "secret.png").write_bytes(png(1))
    with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
        send(server.grpc, request_of([Doc(uri=f"{scheme}{tmp_path}/secret.png")]))


def test_urls_are_fetched_from_allowed_hosts_only(serving, server, client):
    """The shared server's sample photos stand in for a picture host."""
    url = f"{server.http}/static/samples/cat.jpg"
    with (
        serving(f"--allow-hosts={server.http.removeprefix('http://')}") as fetching,
        Client(fetching.grpc) as near,
    ):
        allowed, other = near.stream([Url(url), Url(f"{fetching.http}/static/samples/cat.jpg")])
    np.testing.assert_allclose(
        allowed.vector, client.encode(CHECKOUT / "src/twinlens/probes/cat.jpg"), atol=1e-5
    )
    assert "allow_hosts" in str(other.error)


def test_the_key_guards_every_port_but_not_health(serving):
    with serving(TWINLENS_API_KEY="sesame") as server:
        for target in grpc_targets(server):
            with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                send(target, request_of([Doc(text="cat")]))
        with Client(server.grpc, api_key="sesam") as client, pytest.raises(ServiceError) as caught:
            client.encode("cat")
        assert caught.value.code is Code.UNAUTHENTICATED
        with pytest.raises(Exception, match="UNAUTHENTICATED"):
            clip_client.Client(server.grpc).encode(["cat"])

        with Client(server.grpc, api_key="sesame") as client:
            assert client.encode("cat").shape == (64,)
        assert clip_client.Client(server.grpc, {"Authorization": "sesame"}).encode(["cat"]).shape == (1, 64)
        assert [server.get(path)[0] for path in ("/readyz", "/livez", "/metrics")] == [200, 200, 401]
        assert server.get("/metrics", "Bearer sesame")[0] == 200
        assert "sesame" not in server.log


def test_tls_on_both_ports(serving, tmp_path, monkeypatch):
    certificate, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([*command.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    with serving(f"--tls-cert={certificate}", f"--tls-key={key}") as server:
        assert (server.grpc[:8], server.http[:8]) == ("grpcs://", "https://")
        with Client(server.grpc, ca_file=certificate) as client:
            assert client.encode("cat").shape == (64,)
        with (
            Client(server.grpc, retry_for=0) as untrusting,
            pytest.raises(ServiceError, match="cannot reach"),
        ):
            untrusting.encode("cat")
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert server.get("/readyz")[0] == 200


def test_logs_and_metrics_hold_no_user_content(server):
    secret = "hunter2-private"
    docs = [Document(id=secret, text=secret), Document(blob=secret.encode()), Document(uri=f"/{secret}")]
    for request in (request_of(docs), request_of(docs, item_errors=True), request_of(docs, f"/{secret}")):
        with suppress(grpc.RpcError):
            send(server.grpc, request)
    assert secret not in server.log + server.get("/metrics")[1]


def test_metrics_cover_every_replica(server, client):
    list(client.stream([png(77), b"junk", "a text for the metrics"]))
    for replica in server.pids:
        assert server.metric("twinlens_stage_seconds_count", replica=replica) > 0
        assert server.metric("process_resident_memory_bytes", replica=replica) > 0
    for kind in ("image", "text"):
        for name in ("items_total", "batch_size_count", "queue_wait_seconds_count"):
            assert server.metric(f"twinlens_{name}", stage="encode", kind=kind) > 0
    assert server.metric("twinlens_errors_total", stage="preprocess", kind="image", code="invalid_input") > 0
    assert "twinlens_queue_depth{" in server.get("/metrics")[1]


ISOLATED_RUN = """
import fcntl, socket, struct, sys, time
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # brings loopback up

from twinlens import Client
from twinlens.runtime.local import local_server
with local_server(sys.argv[1:]) as server, Client(server.grpc) as client:
    client.rank("a cat", ["a dog"])
    time.sleep(2)

def counter(group, name):
    names, values = (line.split() for line in open("/proc/net/snmp") if line.startswith(group + ":"))
    return int(values[names.index(name)])
# A look-up goes to a name server that has no route from here, or to a closed port on loopback.
print(counter("Ip", "OutNoRoutes") + counter("Udp", "NoPorts"))
"""


def test_no_process_tries_to_reach_an_outside_host(tiny_siglip2, tmp_path):
    """In a network namespace that has only loopback, where the kernel counts every attempt to leave."""
    isolate = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("unshare") or subprocess.run([*isolate, "true"]).returncode:
        pytest.skip("needs network namespaces")
    switches = ("CI", "JINA_OPTOUT_TELEMETRY", "ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT")
    plain = {name: value for name, value in environment(HOME=str(tmp_path)).items() if name not in switches}
    flags = [f"--model={tiny_siglip2}", f"--cache-dir={tmp_path}", "--backend=openvino:CPU,onnxruntime:cpu"]
    run = subprocess.run(
        [*isolate, sys.executable, "-c", ISOLATED_RUN, *flags], env=plain, capture_output=True
    )
    assert run.stdout == b"0\n", run.stderr.decode()
