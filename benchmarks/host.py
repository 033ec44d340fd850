"""What each process spends on an item when the device takes no time: the limit that a GPU or many cores meet."""

import io
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from http.client import HTTPConnection
from itertools import cycle, islice
from multiprocessing import get_context
from statistics import mean, median
from typing import Any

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
from twinlens.system.cpus import usable_cpus

# As on a GPU.
BATCH, CONCURRENCY = 64, 2
SIDE, ROUNDS = 224, 3
STAGES = ("client", "gateway", "split", "preprocess", "decoders", "encode", "rank")
_JSON_START = b'{"encoding_format":"base64","input":"data:image/jpeg;base64,'
_BOUNDARY = "7d3f0c9a5b1e4c68a2d9f0b7c4e1a853"
_PART = f"--{_BOUNDARY}\r\nContent-Disposition: form-data; name="
_FORM_START = f'{_PART}"encoding_format"\r\n\r\nbase64\r\n{_PART}"input"; filename="a.jpg"\r\n\r\n'.encode()
_FORM_END = f"\r\n--{_BOUNDARY}--\r\n".encode()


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


def bare_ms(jpegs: Sequence[bytes], seconds: float) -> float:
    """The same libraries at the same reduced scale, with nothing around them."""
    keep_buffers_on_the_heap(1)
    resizer, options = Resizer(), ResizeOptions(ResizeAlg.convolution(FilterType.bilinear))
    start, count = time.process_time(), 0
    while (spent := time.process_time() - start) < seconds / 2:
        for jpeg in jpegs:
            image, square = Image.open(io.BytesIO(jpeg)), Image.new("RGB", (SIDE, SIDE))
            image.draft(None, (4 * SIDE, 4 * SIDE))
            image.decodermaxblock = len(jpeg)
            resizer.resize_pil(image, square, options)
            np.asarray(square)
        count += len(jpegs)
    return 1000 * spent / count


class Poster(threading.local):
    """A kept connection for each thread. The standard library's client costs the two cores least."""

    def __init__(self, address: str) -> None:
        self._connection = HTTPConnection(address.removeprefix("http://"))

    def json(self, jpeg: bytes) -> None:
        self._post("application/json", _JSON_START, pybase64.b64encode(jpeg), b'"}')

    def form(self, jpeg: bytes) -> None:
        self._post(f"multipart/form-data; boundary={_BOUNDARY}", _FORM_START, jpeg, _FORM_END)

    def _post(self, kind: str, *parts: bytes) -> None:
        headers = {"Content-Type": kind, "Content-Length": sum(map(len, parts))}
        self._connection.request("POST", "/v1/embeddings", parts, headers)
        if b'"embedding"' not in (body := self._connection.getresponse().read()):
            raise RuntimeError(body)


def run(setup: Setup) -> list[dict[str, Any]]:
    def photos(count: int, *size: tuple[int, int]) -> list[bytes]:
        return list(islice(workload.photos(setup.photos, *size), count))

    large = [noisy(each, quality=88) for each in photos(12, (4000, 3000))]
    samples = {
        "500x375 JPEG": photos(256),
        "1920x1440 JPEG": photos(40, (1920, 1440)),
        f"12 MP JPEG, {sum(map(len, large)) / len(large) / 1e6:.1f} MB": large,
    }
    with (
        setup.server(setup.flow_with(InstantEncode)) as server,
        Client(server.grpc) as client,
        Client(server.grpc) as far_client,
        ThreadPoolExecutor(8) as callers,
        ProcessPoolExecutor(cores := usable_cpus(), get_context("spawn")) as bare,
    ):
        far_client.transport.shares_memory, web = False, Poster(server.http)
        ways = {
            "": client.encode,
            ", one at a time": lambda work: list(map(client.encode, work)),
            ", sent whole": far_client.encode,
            ", HTTP form": lambda work: list(callers.map(web.form, work)),
            ", HTTP JSON": lambda work: list(callers.map(web.json, work)),
        }
        pids, rounds = {"client": os.getpid(), **server.pids}, defaultdict(list)
        for _ in range(ROUNDS):
            for name, jpegs in samples.items():
                # On every core at once, as the server's decoders are.
                ms = mean(bare.map(bare_ms, [jpegs] * cores, [setup.seconds] * cores))
                for way, send in list(ways.items())[: 1 if "1920" in name else None]:
                    row = measure(send, cycle(jpegs), 2 * len(jpegs), setup.seconds, pids)
                    rounds[name + way].append(row | {"bare decode, ms": ms})
            for way in list(ways)[:2]:
                rounds[f"Short text{way}"].append(
                    measure(ways[way], workload.prompts(), 1024, setup.seconds, pids)
                )
    columns = next(iter(rounds.values()))[0]
    return [
        {
            "item": name,
            **{key: median(row[key] for row in rows) if key in rows[0] else None for key in columns},
        }
        for name, rows in rounds.items()
    ]


def measure(
    send: Callable[[list[Any]], object],
    items: Iterator[Any],
    first: int,
    seconds: float,
    pids: dict[str, int],
) -> dict[str, float]:
    rough = first / seconds_taken(send, list(islice(items, first)))
    work, before = list(islice(items, round(rough * seconds))), processor_seconds(pids)
    rate, after = len(work) / seconds_taken(send, work), processor_seconds(pids)
    return {
        "a second": rate,
        **{f"{key}, ms": 1000 * (after[key] - before[key]) / len(work) for key in STAGES},
    }


def processor_seconds(pids: dict[str, int]) -> dict[str, float]:
    """By stage, over all its replicas."""
    totals = dict.fromkeys(STAGES, 0.0)
    for name, pid in pids.items():
        stage, process = name.partition("/")[0], psutil.Process(pid)
        decoders = process.children() if stage == "preprocess" else []
        for key, each in [(stage, process), *(("decoders", decoder) for decoder in decoders)]:
            totals[key] += sum(each.cpu_times()[:2])
    return totals
