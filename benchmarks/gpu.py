"""twinlens on a GPU, through each interface, beside transformers in eager fp16.

That runs bare, and behind one Jina executor as clip-as-service runs it.
A model that has only ONNX graphs has no baseline.

python -m benchmarks gpu --model random-clip-b16
"""

import asyncio
import io
import statistics
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from jina import DocumentArray, Executor, requests

from benchmarks.headline import row
from benchmarks.interfaces import CommandLine, Http, Interface, OurClient
from benchmarks.matrix import camera_files, timed
from benchmarks.peers import through_clip_client
from benchmarks.processes import free_port, listening, stock_flow
from benchmarks.reference import Reference
from benchmarks.setup import Setup, seconds_taken
from benchmarks.towers import compare, encode_stage, rate
from twinlens import Client
from twinlens.backends import parse_backend
from twinlens.model import load_model
from twinlens.model.checkpoint import Checkpoint
from twinlens.pipeline.settings import ModelSettings, from_variables
from twinlens.probes import workload
from twinlens.runtime.local import LocalServer

BATCH, PREPROCESS_THREADS, HTTP_CALLERS, LONE_CALLS = 32, 4, 64, 21
SMALL, LARGE = "500x375 JPEGs/s", "12 MP JPEGs/s"


class Eager:
    """Without a GPU it runs on the CPU in fp32, which only shows that the benchmark works."""

    def __init__(self, model: str) -> None:
        self.device, self.dtype = (
            ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
        )
        self.reference = Reference(model)
        self._tower = self.reference.towers["image"].to(self.device, self.dtype)

    @torch.inference_mode()
    def encode(self, pixels: torch.Tensor) -> np.ndarray:
        return self._tower(pixels.to(self.device, self.dtype)).float().cpu().numpy()


class EagerExecutor(Executor):
    def __init__(self, model: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._eager, self._threads = Eager(model), ThreadPoolExecutor(PREPROCESS_THREADS)

    @requests
    def encode(self, docs: DocumentArray, **kwargs: Any) -> None:
        batches = list(docs.batch(BATCH))
        for batch, pixels in zip(batches, self._threads.map(self._preprocess, batches), strict=True):
            batch.embeddings = self._eager.encode(pixels)

    def _preprocess(self, batch: DocumentArray) -> torch.Tensor:
        files = [io.BytesIO(doc.blob) for doc in batch]
        for doc in batch:
            doc.pop("blob")
        return self._eager.reference.tensors("image", files)


class OneToARequest(Http):
    async def encode(self, items: Any) -> None:
        for item in items:
            await self._embed([item])


def run(setup: Setup) -> list[dict[str, Any]]:
    pool = list(islice(workload.photos(setup.photos), 256))
    # Bytes after the picture make each file distinct, as a server encodes a request's repeats only once.
    small = (photo + number.to_bytes(8) for number, photo in enumerate(cycle(pool)))
    large = camera_files(setup, (4000, 3000), "JPEG", quality=92)
    samples = {SMALL: pool[:64], LARGE: list(islice(large, 4))}
    with setup.server() as server, Client(server.grpc) as client:
        ours = asyncio.run(end_to_end(server, small, large, setup.seconds))
        vectors, device = {kind: client.encode(files) for kind, files in samples.items()}, server.devices[0]

    model = load_model(setup.model, ModelSettings.among(from_variables()).cache_dir)
    backend = device.split()[0]
    stage, theirs = "images/s, the encode stage alone", {}
    ours[stage] = encode_stage(model, backend, setup.seconds)
    if Checkpoint(model.spec.name, model.source).layout.module == "huggingface":
        theirs = behind_jina(setup, {SMALL: small, LARGE: large}) | {stage: bare(setup, pool[:BATCH])}
        reference = Reference(setup.model)
        for kind, files in samples.items():
            cosines = np.vecdot(vectors[kind], reference.vectors("image", [*map(io.BytesIO, files)]))
            ours[f"least cosine to fp32, {kind.removesuffix('/s')}"] = f"{cosines.min():.5f}"
    ours |= compare(model, parse_backend(backend), setup.seconds)
    return [
        *(row(figure, value, theirs.get(figure)) for figure, value in ours.items()),
        row("device", device),
    ]


async def end_to_end(
    server: LocalServer, small: Iterator[bytes], large: Iterator[bytes], seconds: float
) -> dict[str, Any]:
    async def through(kind: type[Interface], callers: int, items: Iterator[Any], count: float) -> float:
        """Items a second, for about `count` of them."""
        clients, each = [kind(server) for _ in range(callers)], max(1, round(count / callers))
        try:
            return each * callers / await timed(clients, "encode", items, each)
        finally:
            await asyncio.gather(*(client.close() for client in clients))

    async def filled(kind: type[Interface], callers: int, items: Iterator[Any], most: float = 1e5) -> float:
        rough = 64.0
        for share in (0.1, 0.25, 1):
            rough = await through(kind, callers, items, min(most, rough * seconds * share))
        return rough

    texts = workload.prompts()
    # The files of a round are all in memory, at 3 MB each.
    figures = {
        SMALL: await filled(OurClient, 1, small),
        LARGE: await filled(OurClient, 1, large, most=2000),
        f"{LARGE}, four clients": await filled(OurClient, 4, large, most=2000),
        "texts/s": await filled(OurClient, 1, texts),
        f"{SMALL}, HTTP, {HTTP_CALLERS} callers": await filled(OneToARequest, HTTP_CALLERS, small),
    }
    figures[f"{SMALL}, embed, with its start"] = await through(
        CommandLine, 1, small, figures[SMALL] * seconds
    )
    client = OurClient(server)
    for name, items in (("photo", small), ("text", texts)):
        waits = [await timed([client], "encode", items, 1) for _ in range(LONE_CALLS)]
        figures[f"one {name}, ms"] = 1000 * statistics.median(waits)
    await client.close()
    return figures


def behind_jina(setup: Setup, inputs: dict[str, Iterator[bytes]]) -> dict[str, float]:
    """If it fails, its log is shown, and the other figures stand."""
    port, figures = free_port(), {}
    command = stock_flow(sys.executable, port, "benchmarks.gpu.EagerExecutor", {"model": setup.model})
    try:
        with listening(command, port, setup.folder("eager") / "log"):
            encode = through_clip_client(f"grpc://127.0.0.1:{port}", BATCH * PREPROCESS_THREADS)
            for kind, files in inputs.items():
                figures[kind] = rate(
                    lambda count, files=files: seconds_taken(encode, list(islice(files, count))),
                    setup.seconds,
                    least=2 * BATCH * PREPROCESS_THREADS if kind == SMALL else 8,
                )
    except Exception as error:
        print("The baseline failed:", error, *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
    return figures


def bare(setup: Setup, photos: list[bytes]) -> float:
    eager = Eager(setup.model)
    pixels = eager.reference.tensors("image", [*map(io.BytesIO, photos)])
    return rate(
        lambda count: seconds_taken(list, map(eager.encode, [pixels] * (count // BATCH))), setup.seconds
    )
