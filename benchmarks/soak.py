"""The server's memory under crowds, long streams and large requests. Meant for --model random-tiny."""

import asyncio
import itertools
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import grpc

from benchmarks.setup import Setup, memory_mb
from twinlens import AsyncClient
from twinlens.probes import workload
from twinlens.wire.messages import ENCODE, STREAM_METHOD, Doc, Request
from twinlens.wire.requests import docs_of, new_request

CROWD = 200


def run(setup: Setup) -> list[dict[str, Any]]:
    pool = list(itertools.islice(workload.photos(setup.photos), 512))

    def photos(count: int) -> Iterator[bytes]:
        return itertools.islice(itertools.cycle(pool), count)

    async def through_client(items: Iterator[Any], batch_size: int = 32) -> int:
        async with AsyncClient(server.grpc, batch_size=batch_size) as client:
            return sum([each.vector is not None async for each in client.stream(items)])

    async def through_stream(items: Iterator[bytes]) -> int:
        """As clip_client sends them: 8 to a request, as fast as the connection takes them."""

        def requests() -> Iterator[bytes]:
            while batch := list(itertools.islice(items, 8)):
                request = new_request(ENCODE, drop_image_content=True)
                docs_of(request).extend(Doc(blob=blob) for blob in batch)
                yield request.SerializeToString()

        own_connection = [("grpc.use_local_subchannel_pool", 1)]
        async with grpc.aio.insecure_channel(server.grpc.removeprefix("grpc://"), own_connection) as channel:
            replies = channel.stream_stream(STREAM_METHOD, response_deserializer=Request.FromString)(
                requests()
            )
            return sum([len(docs_of(reply)) async for reply in replies])

    async def crowd(one: Callable[[Iterator[bytes]], Awaitable[int]]) -> int:
        return sum(await asyncio.gather(*(one(photos(64)) for _ in range(CROWD))))

    def mostly_texts() -> Iterator[Any]:
        texts, images = workload.prompts(), photos(10_000)
        return (next(texts if index % 10 else images) for index in range(100_000))

    loads: dict[str, Callable[[], Any]] = {
        "100,000 items from one client, a tenth of them photos": lambda: through_client(mostly_texts()),
        "photos, 320 to a request": lambda: through_client(photos(6400), batch_size=320),
        f"photos from {CROWD} clients": lambda: crowd(through_client),
        f"photos from {CROWD} streams": lambda: crowd(through_stream),
    }
    rows = []
    for name, load in loads.items():
        with setup.server() as server:
            rows.append({"load": name, **watch(server.process.pid, load)})
    return rows


def watch(pid: int, load: Callable[[], Any]) -> dict[str, Any]:
    samples, done = [memory_mb(pid)], threading.Event()

    def sample() -> None:
        while not done.wait(0.5):
            samples.append(memory_mb(pid))

    threading.Thread(target=sample, daemon=True).start()
    start = time.perf_counter()
    answered = asyncio.run(load())
    rate = answered / (time.perf_counter() - start)
    done.set()
    half = len(samples) // 2
    peaks = {
        "peak in first half, MB": max(samples[: half + 1]),
        "peak in second half, MB": max(samples[half:]),
    }
    return {"answered": answered, "items/s": rate, "idle, MB": samples[0], **peaks}
