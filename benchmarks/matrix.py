"""Each feature through each interface: one item alone, and many from 1 and from 32 clients."""

import asyncio
import io
import itertools
import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import pillow_heif
from PIL import Image

from benchmarks.interfaces import INTERFACES, CommandLine, Interface
from benchmarks.setup import Setup
from twinlens.probes import workload
from twinlens.runtime.local import LocalServer

CROWD = 32
RANK = "rank 100 labels"
LABELS = list(itertools.islice(workload.prompts(), 100))


def run(setup: Setup) -> list[dict[str, Any]]:
    pillow_heif.register_heif_opener()
    inputs = {
        "500x375 JPEG": workload.photos(setup.photos),
        "12 MP JPEG": camera_files(setup, (4000, 3000), "JPEG", quality=92),
        "2 MP PNG": camera_files(setup, (1600, 1200), "PNG"),
        "12 MP HEIC": camera_files(
            setup, (4000, 3000), "HEIF", quality=50, enc_params={"preset": "ultrafast"}
        ),
        "text": workload.prompts(),
        RANK: workload.photos(setup.photos),
    }
    with setup.server() as server:
        return asyncio.run(all_rows(server, inputs, setup.seconds))


def camera_files(setup: Setup, size: tuple[int, int], file_format: str, **options: Any) -> Iterator[bytes]:
    """Enlarged photos, with a sensor's noise so that they weigh what a camera's do."""
    files = []
    for index, photo in enumerate(setup.photos[:4]):
        path = setup.work / f"{photo.stem}-{size[0]}.{file_format.lower()}"
        if not path.exists():
            pixels = np.asarray(Image.open(photo).convert("RGB").resize(size), np.float32)
            pixels += np.random.default_rng(index).normal(0, 4, (*size[::-1], 1))
            buffer = io.BytesIO()
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(buffer, file_format, **options)
            path.write_bytes(buffer.getvalue())
        files.append(path.read_bytes())
    # A numbered box after the picture makes each file distinct. Decoders pass over it.
    for number, file in enumerate(itertools.cycle(files)):
        yield file + (16).to_bytes(4) + b"free" + number.to_bytes(8)


async def all_rows(
    server: LocalServer, inputs: dict[str, Iterator[Any]], seconds: float
) -> list[dict[str, Any]]:
    rows = []
    for work, items in inputs.items():
        rate = None
        for name, kind in INTERFACES.items():
            # The command line is one user's process; its start-up is part of the time of a lone item.
            crowd = [kind(server) for _ in range(1 if kind is CommandLine else CROWD)]
            lone = statistics.median([await timed(crowd[:1], work, items, 1) for _ in range(5)])
            rate = rate or 8 / await timed(crowd[:1], work, items, 8)
            count = max(CROWD, round(rate * seconds))
            row = {
                "work": work,
                "interface": name,
                "one, ms": 1000 * lone,
                "1 client, /s": None,
                f"{CROWD} clients, /s": None,
            }
            if kind is not CommandLine:
                row["1 client, /s"] = count / await timed(crowd[:1], work, items, count)
                each = -(-count // CROWD)
                row[f"{CROWD} clients, /s"] = each * CROWD / await timed(crowd, work, items, each)
            elif work != RANK:
                row["1 client, /s"] = 3 * count / await timed(crowd, work, items, 3 * count)
            rows.append(row)
            await asyncio.gather(*(client.close() for client in crowd))
    return rows


async def timed(clients: list[Interface], work: str, items: Iterator[Any], each: int) -> float:
    shares = [(client, await client.prepare(list(itertools.islice(items, each)))) for client in clients]
    start = time.perf_counter()
    await asyncio.gather(
        *(client.rank(own, LABELS) if work == RANK else client.encode(own) for client, own in shares)
    )
    return time.perf_counter() - start
