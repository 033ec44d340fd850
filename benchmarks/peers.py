"""clip-server and Infinity beside twinlens, on photos. Each is tried at several settings.

CLIP_SERVER_ENV and INFINITY_ENV name the virtual environments that they are installed in.
"""

import json
import os
import shutil
import statistics
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import clip_client
import jina
from docarray import Document
from huggingface_hub import snapshot_download

from benchmarks.baseline import Baseline
from benchmarks.interfaces import as_string
from benchmarks.processes import free_port, listening, stock_flow
from benchmarks.setup import Setup, memory_mb, seconds_taken
from twinlens.probes import workload
from twinlens.system.cpus import usable_cpus

Encode = Callable[[list[bytes]], object]


def run(setup: Setup) -> list[dict[str, Any]]:
    photos, rows = workload.photos(setup.photos), []
    for name, pid, encode in chain(twinlens(setup), clip_server(setup), infinity(setup)):
        rough = 16 / seconds_taken(encode, list(islice(photos, 16)))
        lone = statistics.median(seconds_taken(encode, [photo]) for photo in list(islice(photos, 9)))
        count = max(64, round(2 * rough * setup.seconds))
        rate = count / seconds_taken(encode, list(islice(photos, count)))
        rows.append(
            {"server": name, "images/s": rate, "one image, ms": 1000 * lone, "memory, MB": memory_mb(pid)}
        )
    return rows


def through_clip_client(address: str, batch_size: int = 8) -> Encode:
    # Jina's own gateway listens before its executor has loaded.
    if not any(jina.Client(host=address).is_flow_ready() or time.sleep(2) for _ in range(60)):
        raise RuntimeError(f"the Flow at {address} did not become ready")
    client = clip_client.Client(address)
    return lambda photos: client.encode([Document(blob=photo) for photo in photos], batch_size=batch_size)


def twinlens(setup: Setup) -> Iterator[tuple[str, int, Encode]]:
    with setup.server() as server:
        yield "twinlens, defaults", server.process.pid, through_clip_client(server.grpc)


def clip_server(setup: Setup) -> Iterator[tuple[str, int, Encode]]:
    """It is given the baseline's graphs. Its own preprocessing crops, which changes the vectors and not the time."""
    folder = setup.folder("clip-server")
    for kind, name in (("image", "visual"), ("text", "textual")):
        graph = Baseline(setup, kind).graph
        shutil.copy(graph, folder / f"{name}.onnx")
        for weights in graph.parent.glob(f"{graph.name}.data"):
            shutil.copy(weights, folder)
    python, port = Path(os.environ["CLIP_SERVER_ENV"], "bin/python"), free_port()
    uses_with = {"name": "ViT-B-16::openai", "model_path": str(folder)}
    command = stock_flow(python, port, "clip_server.executors.clip_onnx.CLIPEncoder", uses_with)
    for name, variables in {
        "defaults": {},
        "OMP_NUM_THREADS set": {"OMP_NUM_THREADS": str(usable_cpus())},
    }.items():
        with listening(command, port, folder / "log", **variables) as pid:
            yield f"clip-server 0.8.3, ONNX, {name}", pid, through_clip_client(f"grpc://127.0.0.1:{port}")


def infinity(setup: Setup) -> Iterator[tuple[str, int, Encode]]:
    program, port = Path(os.environ["INFINITY_ENV"], "bin/infinity_emb"), free_port()
    command = [
        str(program),
        "v2",
        f"--model-id={with_architectures(setup)}",
        "--host=127.0.0.1",
        f"--port={port}",
    ]
    command += ["--engine=torch", "--device=cpu", "--no-bettertransformer", "--no-model-warmup"]
    for dtype, batch_size in (("auto", 32), ("float32", 8)):
        flags = [f"--dtype={dtype}", f"--batch-size={batch_size}"]
        with listening(command + flags, port, setup.folder("infinity") / "log") as pid:
            yield f"Infinity 0.0.78, torch, {dtype}, batch {batch_size}", pid, partial(post_to_infinity, port)


def with_architectures(setup: Setup) -> Path:
    """Infinity fails on a config.json that names no architecture, as SigLIP2's does not."""
    folder = setup.folder("infinity")
    for file in Path(
        snapshot_download(setup.model, allow_patterns=["*.json", "*.safetensors", "*.model"])
    ).iterdir():
        (folder / file.name).unlink(missing_ok=True)
        if file.name == "config.json":
            config = json.loads(file.read_text())
            (folder / file.name).write_text(json.dumps({"architectures": ["SiglipModel"]} | config))
        else:
            (folder / file.name).symlink_to(file.resolve())
    return folder


def post_to_infinity(port: int, photos: list[bytes]) -> None:
    def post(batch: list[bytes]) -> None:
        body = json.dumps(
            {"input": [*map(as_string, batch)], "modality": "image", "encoding_format": "base64"}
        )
        url, headers = f"http://127.0.0.1:{port}/embeddings", {"Content-Type": "application/json"}
        with urllib.request.urlopen(urllib.request.Request(url, body.encode(), headers)) as response:
            response.read()

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(post, [photos[at : at + 32] for at in range(0, len(photos), 32)]))
