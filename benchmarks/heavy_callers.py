"""Ways in which one caller can load a server. Each lasts for a `with` block, and stays on loopback."""

import io
import json
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc
from PIL import Image

from twinlens import Client, ServiceError, Url
from twinlens.runtime.report import Report
from twinlens.wire.messages import ENCODE, STREAM_METHOD, Doc
from twinlens.wire.requests import docs_of, new_request

# On a server's PYTHONPATH, this makes a PNG that ends in b"crash" or b"hang" do that to its decoder.
FRAGILE = Path(__file__).with_name("fragile")


def connect(address: str) -> socket.socket:
    url = urlsplit(address)
    return socket.create_connection((url.hostname, url.port), timeout=60)


def post(server: Report, header: str, body: bytes) -> socket.socket:
    connection = connect(server.http)
    connection.sendall(f"POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\n{header}\r\n\r\n".encode() + body)
    return connection


@cache
def flat_png(side: int, level: int = 0) -> bytes:
    Image.new("1" if side > 1000 else "L", (side, side), level).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@contextmanager
def repeating(step: Callable[[], object], threads: int = 1, pause: float = 0) -> Iterator[None]:
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(pause):
            with suppress(ServiceError, OSError):
                step()

    for _ in range(threads):
        threading.Thread(target=repeat, daemon=True).start()
    try:
        yield
    finally:
        done.set()


@contextmanager
def calling(server: Report, items: list[Any], threads: int = 1) -> Iterator[None]:
    """Sends the same items again and again, on one connection."""
    with Client(server.grpc) as client, repeating(lambda: list(client.stream(items)), threads):
        yield


@contextmanager
def unread_replies(server: Report) -> Iterator[None]:
    body = json.dumps({"input": ["a"] * 16_384}, separators=(",", ":")).encode()
    with ExitStack() as connections:
        for _ in range(10):
            connections.enter_context(post(server, f"Content-Length: {len(body)}", body))
        yield


@contextmanager
def unread_streams(server: Report) -> Iterator[None]:
    request = new_request(ENCODE)
    docs_of(request).extend([Doc(text="a")] * 16_384)
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.http2.bdp_probe", 0)]
    with ExitStack() as channels:
        calls = []
        for _ in range(10):
            channel = channels.enter_context(grpc.insecure_channel(urlsplit(server.grpc).netloc, options))
            calls.append(channel.stream_stream(STREAM_METHOD)(iter([request.SerializeToString()] * 8)))
        yield


@contextmanager
def silent_connections(server: Report, count: int = 4096) -> Iterator[None]:
    with ExitStack() as connections:
        for address in [server.http, server.grpc] * count:
            connections.enter_context(connect(address))
        yield


@contextmanager
def slow_uploads(server: Report) -> Iterator[None]:
    """Two that declare 128 MiB and two chunked ones. Each starts with 100 kB, and goes on at 10 kB a second."""

    def chunk(size: int) -> bytes:
        return b"%x\r\n%b\r\n" % (size, b" " * size)

    with ExitStack() as held:
        for header in [f"Content-Length: {128 << 20}", "Transfer-Encoding: chunked"] * 2:
            connection = held.enter_context(post(server, header, chunk(100_000)))
            held.enter_context(repeating(lambda each=connection: each.sendall(chunk(1000)), pause=0.1))
        yield


@contextmanager
def silent_urls(server: Report, count: int = 64) -> Iterator[None]:
    with socket.create_server(("127.0.0.1", 0), backlog=256) as host:
        address = f"http://127.0.0.1:{host.getsockname()[1]}"
        with calling(server, [Url(f"{address}/{number}") for number in range(count)]):
            yield


@contextmanager
def large_urls(server: Report, size: int = 120_000_000) -> Iterator[None]:
    class Host(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(200)
            self.send_header("Content-Length", str(size))
            self.end_headers()
            with suppress(OSError):
                self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    body = flat_png(8).ljust(size, b"\0")
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as host:
        threading.Thread(target=host.serve_forever, daemon=True).start()
        with calling(server, [Url(f"http://127.0.0.1:{host.server_port}/{number}") for number in range(32)]):
            yield
        host.shutdown()


def huge_pictures(server: Report) -> Any:
    return calling(server, [flat_png(15_780) + bytes([number]) for number in range(24)])


def single_calls(server: Report) -> Any:
    return calling(server, [flat_png(8)] * 32, threads=160)


def crashing_files(server: Report) -> Any:
    return calling(server, [flat_png(8) + b"crash"])


def hanging_files(server: Report) -> Any:
    return calling(server, [flat_png(8) + b"hang"])
