"""One caller loads the server while another sends single photos. SOAK_ONLY picks loads by name."""

import asyncio
import itertools
import os
import statistics
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any

import grpc
import httpx
import psutil

from twinlens.executors import quiet_jina  # noqa: F401  # isort: skip
from jina import Executor, requests

from benchmarks import heavy_callers
from benchmarks.setup import Setup, memory_mb, seconds_taken
from twinlens import AsyncClient, Client
from twinlens.probes import workload
from twinlens.runtime.report import Report
from twinlens.wire.messages import ENCODE, STREAM_METHOD, Doc, Request
from twinlens.wire.requests import docs_of, new_request

CROWD = 200
# The server is killed if all its processes together pass this.
MEMORY_CAP_MB = 1600
_PAUSE_SECONDS = 0.1

Load = Callable[[Report], AbstractContextManager[object]]


class Hangs(Executor):
    @requests(on="/hang")
    def hang(self, **_: Any) -> None:
        time.sleep(3600)


@contextmanager
def hanging_executor(server: Report) -> Iterator[None]:
    with Client(server.grpc) as client, heavy_callers.repeating(lambda: client.call("/hang", [{"id": "a"}])):
        yield


def crowd(one: Callable[[Report, list[bytes]], Awaitable[None]], photos: list[bytes], server: Report) -> Any:
    async def all_at_once() -> None:
        await asyncio.gather(*(one(server, photos) for _ in range(CROWD)), return_exceptions=True)

    return heavy_callers.repeating(lambda: asyncio.run(all_at_once()))


async def through_client(server: Report, photos: list[bytes]) -> None:
    async with AsyncClient(server.grpc) as client:
        await client.encode(photos)


async def through_stream(server: Report, photos: list[bytes]) -> None:
    """As clip_client sends them: 8 to a request, as fast as the connection takes them."""

    def each_request() -> Iterator[bytes]:
        for start in range(0, len(photos), 8):
            request = new_request(ENCODE, drop_image_content=True)
            docs_of(request).extend(Doc(blob=blob) for blob in photos[start : start + 8])
            yield request.SerializeToString()

    own_connection = [("grpc.use_local_subchannel_pool", 1)]
    async with grpc.aio.insecure_channel(server.grpc.removeprefix("grpc://"), own_connection) as channel:
        async for _ in channel.stream_stream(STREAM_METHOD, response_deserializer=Request.FromString)(
            each_request()
        ):
            pass


def run(setup: Setup) -> list[dict[str, Any]]:
    photos = list(itertools.islice(workload.photos(setup.photos), 64))
    loads: dict[str, Load] = {
        "Sends photos without pause": partial(heavy_callers.calling, items=photos * 10),
        f"Sends photos from {CROWD} clients": partial(crowd, through_client, photos),
        f"Sends photos on {CROWD} streams": partial(crowd, through_stream, photos),
        "Posts 16,384 texts on ten connections, and reads no reply": heavy_callers.unread_replies,
        "The same on ten gRPC streams": heavy_callers.unread_streams,
        "Opens 4,096 silent connections to each port": heavy_callers.silent_connections,
        "Uploads four bodies at 10 kB/s": heavy_callers.slow_uploads,
        "Sends 64 URLs of a silent host": heavy_callers.silent_urls,
        "Sends 32 URLs of 120 MB": heavy_callers.large_urls,
        "Sends 24 PNGs of 249 megapixels": heavy_callers.huge_pictures,
        "Keeps 160 single calls coming": heavy_callers.single_calls,
        "Sends files that crash a decoder": heavy_callers.crashing_files,
        "Sends files that hang a decoder": heavy_callers.hanging_files,
        "Makes a user's executor hang": hanging_executor,
    }
    os.environ["PYTHONPATH"] += os.pathsep + str(heavy_callers.FRAGILE)
    only = os.environ.get("SOAK_ONLY", "")
    flags = setup.flow_with(Hangs), "--allow-hosts=127.0.0.1"
    return [
        {"one caller": name, **measure(setup, flags, load, photos[0])}
        for name, load in loads.items()
        if only in name
    ]


def measure(setup: Setup, flags: tuple[str, ...], load: Load, photo: bytes) -> dict[str, Any]:
    with setup.server(*flags) as server, Client(server.grpc) as client, httpx.Client(timeout=60) as web:
        # Long enough to need room among the uploads.
        form = {"query": ("photo.jpg", photo + bytes(200_000)), "candidates": (None, "a")}
        calls = {
            "gRPC": partial(client.encode, photo),
            "HTTP": lambda: web.post(f"{server.http}/rank", files=form).raise_for_status(),
        }

        def waits(seconds: float) -> dict[str, list[float]]:
            found, end = {name: list[float]() for name in calls}, time.monotonic() + seconds
            while time.monotonic() < end:
                for name, call in calls.items():
                    time.sleep(_PAUSE_SECONDS)
                    found[name].append(1000 * seconds_taken(call))
            return found

        usual, samples = waits(2), [memory_mb(server.process.pid)]

        def sample() -> None:
            with suppress(psutil.Error):
                samples.append(memory_mb(server.process.pid))
            if samples[-1] > MEMORY_CAP_MB:
                server.process.kill()

        # In a process of its own, so that its threads do not slow the second caller's.
        ours, theirs = get_context("spawn").Pipe()
        report = Report(server.models, [], server.grpc, server.http, server.pids)
        caller = get_context("spawn").Process(target=keep_loading, args=[load, report, theirs])
        caller.start()
        try:
            with heavy_callers.repeating(sample, pause=0.5):
                ours.recv()
                loaded = waits(setup.seconds)
        finally:
            caller.kill()
    row: dict[str, Any] = {"idle, MB": samples[0], "peak, MB": max(samples)}
    for name in calls:
        row[f"{name} usual, ms"] = statistics.median(usual[name])
        row[f"{name} median, ms"], row[f"{name} worst, ms"] = (
            statistics.median(loaded[name]),
            max(loaded[name]),
        )
    return row


def keep_loading(load: Load, server: Report, pipe: Connection) -> None:
    with load(server):
        pipe.send("started")
        pipe.recv()
