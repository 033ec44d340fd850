"""twinlens on a GPU beside transformers in eager fp16: bare, and behind one Jina executor as clip-as-service runs it.

python -m benchmarks gpu --model random-clip-b16 --serve=--backend=torch:cuda:0
"""

import io
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from jina import DocumentArray, Executor, requests

from benchmarks.headline import row
from benchmarks.peers import through_clip_client
from benchmarks.processes import free_port, listening, stock_flow
from benchmarks.reference import Reference
from benchmarks.setup import Setup, seconds_taken
from twinlens import Client
from twinlens.inference.encoder import Encoder
from twinlens.inference.selection import choose
from twinlens.model import load_model
from twinlens.pipeline.settings import ModelSettings, from_variables
from twinlens.probes import workload
from twinlens.system.cpus import usable_cpus

BATCH, PREPROCESS_THREADS = 32, 4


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


def run(setup: Setup) -> list[dict[str, Any]]:
    pool = list(islice(workload.photos(setup.photos), 1024))

    def rate(encode: Any) -> float:
        rough = 256 / seconds_taken(encode, pool[:256])
        count = max(256, round(rough * setup.seconds))
        return count / seconds_taken(encode, list(islice(cycle(pool), count)))

    exact = Reference(setup.model).vectors("image", [io.BytesIO(photo) for photo in pool[:64]])
    with setup.server() as server, Client(server.grpc) as client:
        ours, cosines = rate(client.encode), (client.encode(pool[:64]) * exact).sum(axis=1)
        backend = server.devices[0].split()[0]

    port = free_port()
    command = stock_flow(sys.executable, port, "benchmarks.gpu.EagerExecutor", {"model": setup.model})
    with listening(command, port, setup.folder("eager") / "log"):
        theirs = rate(through_clip_client(f"grpc://127.0.0.1:{port}", BATCH * PREPROCESS_THREADS))

    eager = Eager(setup.model)
    pixels = eager.reference.tensors("image", [io.BytesIO(photo) for photo in pool[:BATCH]])
    bare = rate(
        lambda photos: [eager.encode(pixels[: len(photos) - at]) for at in range(0, len(photos), BATCH)]
    )
    model, threads = load_model(setup.model, ModelSettings.among(from_variables()).cache_dir), usable_cpus()
    with closing(Encoder.open(model, choose(model, backend, threads=threads), threads=threads)) as encoder:
        ready = np.resize(
            model.reference("image").inputs,
            (encoder.batch_size("image"), *model.reference("image").inputs.shape[1:]),
        )
        with ThreadPoolExecutor(encoder.concurrency) as calls:

            def encode_stage(photos: list[bytes]) -> None:
                batches = [ready[: len(photos) - at] for at in range(0, len(photos), len(ready))]
                list(calls.map(lambda batch: encoder.encode("image", batch), batches))

            stage = rate(encode_stage)
    return [
        row(f"JPEGs/s end to end, {backend} against {eager.device}", ours, theirs),
        row("images/s, the encode stage alone", stage, bare),
        row("least cosine to fp32", f"{cosines.min():.5f}"),
    ]
