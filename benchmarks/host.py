"""What each process spends on an item when the device takes no time: the limit that a GPU or many cores meet."""

import io
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from typing import Any

import httpx
import numpy as np
import psutil
import pybase64
from cykooz_resizer import FilterType, ResizeAlg, ResizeOptions, Resizer
from PIL import Image

from benchmarks.setup import Setup, seconds_taken
from twinlens import Client
from twinlens.executors import Encode
from twinlens.inference.batcher import Batcher
from twinlens.probes import workload
from twinlens.system.allocator import keep_buffers_on_the_heap

# As on a GPU.
BATCH, CONCURRENCY = 64, 2
SIDE = 224
STAGES = ("client", "gateway", "split", "preprocess", "decoders", "encode", "rank")


class InstantEncode(Encode):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        stage: Any = self.stage
        vectors, sizes = (
            np.ones((BATCH, stage.spec.dimensions), np.float32),
            dict.fromkeys(stage._towers, BATCH),
        )
        for tower in stage._towers.values():
            tower.value.encode = lambda _, batch, alone: vectors
        stage._batcher = Batcher(sizes, CONCURRENCY)
        stage.status().update(batch=sizes, concurrency=CONCURRENCY)


def noisy(jpeg: bytes, **options: int) -> bytes:
    """A sensor's noise is most of a camera's file, and of the time to decode it."""
    pixels = np.asarray(Image.open(io.BytesIO(jpeg)), np.int16)
    pixels = pixels + np.random.default_rng(0).integers(-9, 10, (*pixels.shape[:2], 1), np.int16)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def bare_ms(jpegs: Sequence[bytes]) -> float:
    """The same libraries at the same reduced scale, with nothing around them."""
    resizer, options = Resizer(), ResizeOptions(ResizeAlg.convolution(FilterType.bilinear))
    start = time.process_time()
    for jpeg in jpegs:
        image, square = Image.open(io.BytesIO(jpeg)), Image.new("RGB", (SIDE, SIDE))
        image.draft(None, (4 * SIDE, 4 * SIDE))
        resizer.resize_pil(image, square, options)
        np.asarray(square)
    return 1000 * (time.process_time() - start) / len(jpegs)


def run(setup: Setup) -> list[dict[str, Any]]:
    def photos(count: int, *size: tuple[int, int]) -> list[bytes]:
        return list(islice(workload.photos(setup.photos, *size), count))

    keep_buffers_on_the_heap(1)
    large = [noisy(each, quality=88) for each in photos(6, (4000, 3000))]
    samples = {
        "500x375 JPEG": photos(256),
        "1920x1440 JPEG": photos(40, (1920, 1440)),
        f"12 MP JPEG, {sum(map(len, large)) / len(large) / 1e6:.1f} MB": large,
    }
    rows = []
    with (
        setup.server(setup.flow_with(InstantEncode)) as server,
        Client(server.grpc) as client,
        httpx.Client(timeout=60) as web,
        ThreadPoolExecutor(8) as callers,
    ):

        def post(jpeg: bytes) -> None:
            body = b'{"encoding_format":"base64","input":"data:image/jpeg;base64,%b"}' % pybase64.b64encode(
                jpeg
            )
            web.post(f"{server.http}/v1/embeddings", content=body).raise_for_status()

        def measure(name: str, send: Callable[[list[Any]], object], items: Any, first: int) -> dict[str, Any]:
            rough = first / seconds_taken(send, list(islice(items, first)))
            work, pids = (
                list(islice(items, round(rough * setup.seconds))),
                {"client": os.getpid(), **server.pids},
            )
            before = processor_seconds(pids)
            rate = len(work) / seconds_taken(send, work)
            after = processor_seconds(pids)
            costs = {f"{key}, ms": 1000 * (after[key] - before[key]) / len(work) for key in STAGES}
            return {"item": name, "a second": rate, **costs, "bare decode, ms": None}

        for name, jpegs in samples.items():
            rows.append(
                measure(name, client.encode, cycle(jpegs), 2 * len(jpegs))
                | {"bare decode, ms": bare_ms(jpegs)}
            )
        rows.append(measure("The same by HTTP", lambda work: list(callers.map(post, work)), cycle(large), 12))
        rows.append(measure("Short text", client.encode, workload.prompts(), 2048))
    return rows


def processor_seconds(pids: dict[str, int]) -> dict[str, float]:
    """By stage, over all its replicas."""
    totals = dict.fromkeys(STAGES, 0.0)
    for name, pid in pids.items():
        stage, process = name.partition("/")[0], psutil.Process(pid)
        decoders = process.children() if stage == "preprocess" else []
        for key, each in [(stage, process), *(("decoders", decoder) for decoder in decoders)]:
            totals[key] += sum(each.cpu_times()[:2])
    return totals
