"""`twinlens serve immich` under Immich's load, taking turns with what Immich's own service runs.

The model must be a SigLIP checkpoint of transformers', from which a folder in Immich's layout is made.
"""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image, ImageOps
from tests.gateway.immich import stock

from benchmarks.headline import row
from benchmarks.setup import Setup, memory_mb, seconds_taken
from twinlens.probes import workload
from twinlens.runtime.local import local_server
from twinlens.system.cpus import usable_cpus

NAME = "ViT-B-16-SigLIP2__webli"
ROUNDS, PHOTOS, TEXTS, AT_ONCE = 3, 24, 15, 2


def run(setup: Setup) -> list[dict[str, Any]]:
    cache = setup.folder("immich")
    folder = cache / "clip" / NAME
    if not (folder / "textual/tokenizer_config.json").exists():
        # In a process of its own, so that torch's threads and memory are gone before the timing.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(write_folder, setup.model, folder).result()
    pictures = (Image.open(path).convert("RGB") for path in setup.photos[:: -(-len(setup.photos) // PHOTOS)])
    photos = [stock.preview(ImageOps.fit(picture, (1920, 1440))) for picture in pictures]
    prompts = workload.prompts()

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cpus()
    # Left spinning after its turn, it would slow the server that is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    baseline = stock.Service(folder, options)
    with local_server(["immich", f"--immich-cache={cache}", *setup.serve]) as server:

        def encode(post: Callable[..., Any], item: Any) -> Any:
            return stock.vector_of(post(server.http, NAME, item))

        image, text = partial(encode, stock.post_image), partial(encode, stock.post_text)
        cosines = {
            "photos": [image(photo) @ baseline.image(photo) for photo in photos],
            "texts": [text(prompt) @ baseline.text(prompt) for prompt in islice(prompts, len(photos))],
        }
        rounds = [
            [per_second(each, cycle(photos), setup.seconds) for each in (image, baseline.image)]
            + [lone_ms(each, prompts) for each in (text, baseline.text)]
            for _ in range(ROUNDS)
        ]
        medians = np.median(rounds, axis=0).tolist()
        return [
            row("photos/s, two at a time", *medians[:2]),
            row("one text, ms", *medians[2:]),
            row("memory with both towers, MB", memory_mb(server.process.pid)),
            *(
                row(f"mean and least cosine, {len(each)} {kind}", f"{np.mean(each):.5f}, {min(each):.5f}")
                for kind, each in cosines.items()
            ),
        ]


def per_second(encode: Callable[[bytes], object], photos: Iterator[bytes], seconds: float) -> float:
    start = time.perf_counter()

    def send(_: int) -> int:
        count = 0
        while time.perf_counter() < start + seconds:
            encode(next(photos))
            count += 1
        return count

    with ThreadPoolExecutor(AT_ONCE) as threads:
        return sum(threads.map(send, range(AT_ONCE))) / (time.perf_counter() - start)


def lone_ms(encode: Callable[[str], object], prompts: Iterator[str]) -> float:
    return 1000 * statistics.median(seconds_taken(encode, prompt) for prompt in islice(prompts, TEXTS))


def write_folder(model: str, folder: Path) -> None:
    """With the older generation of graphs, and the configuration of open_clip's SigLIP."""
    from huggingface_hub import snapshot_download
    from tests.model.families.foreign import write_immich

    from benchmarks.reference import Reference

    image, text = Reference(model).towers.values()
    vision = image.model.config.vision_config
    config = {
        "embed_dim": vision.hidden_size,
        "text_cfg": {"context_length": 64, "tokenizer_kwargs": {"clean": "canonicalize"}},
    }
    preprocess = {"size": vision.image_size, "mean": [0.5] * 3, "std": [0.5] * 3}
    preprocess |= {"interpolation": "bicubic", "resize_mode": "squash"}
    files = model if Path(model).is_dir() else snapshot_download(model, allow_patterns="tokenizer*.json")
    write_immich(
        folder,
        image.model,
        image,
        text,
        config=config,
        preprocess=preprocess,
        tokenizer=Path(files),
    )
