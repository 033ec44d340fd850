"""For `benchmarks gpu`: the image tower alone, in each way that `auto` does or might run it."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.setup import seconds_taken
from twinlens.backends import BackendSpec
from twinlens.backends.torch import cuda
from twinlens.backends.torch.network import Network
from twinlens.inference.encoder import Choice, Encoder
from twinlens.inference.selection import choose
from twinlens.model import Model
from twinlens.model.libraries import library_of
from twinlens.system.cpus import usable_cpus


def rate(seconds_for: Callable[[int], float], seconds: float, least: int = 64) -> float:
    """A first round warms up, a second finds how many items fill the time, and the third counts."""
    seconds_for(least)
    count = least * max(1, round(seconds / seconds_for(least)))
    return count / seconds_for(count)


def encode_stage(model: Model, backend: str, seconds: float) -> float:
    return _measure(model, _chosen(model, backend), seconds)[0]


def compare(model: Model, served: BackendSpec, seconds: float) -> dict[str, str]:
    """A way that fails is a row with its error. On the processor this only shows that the benchmark works."""
    device = "cpu" if served.shares_processor else f"cuda:{served.device.partition(':')[2] or 0}"
    ways = {f"onnxruntime:{device}": contextlib.nullcontext}
    if not served.shares_processor:
        ways[f"onnxruntime:{device.replace('cuda', 'tensorrt')}"] = contextlib.nullcontext
    if library_of(model.source):
        ways[f"torch:{device}"] = contextlib.nullcontext
        for kernel in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION):
            ways[f"torch:{device} with {kernel.name.lower()}"] = partial(sdpa_kernel, kernel)
        if not served.shares_processor:
            for size in (64, 128, 256):
                ways[f"torch:{device} in batches of {size}"] = partial(
                    patch.object, cuda, "_BATCH_SIZES", (1, size)
                )
        ways[f"torch:{device} with compiled layers"] = _compiled_layers

    figures = {}
    for name, way in ways.items():
        try:
            choice = _chosen(model, name.split()[0])
            if "batches" in name:
                choice = Choice(choice.backend, choice.precisions)
            with way():
                per_second, start, cosine = _measure(model, choice, seconds)
            precision = choice.precisions["image"]
            figures[name] = (
                f"{per_second:,.0f} images/s in {precision}, opens in {start:.1f} s, cosine {cosine:.5f}"
            )
        except Exception as error:
            print(f"{name}: {error}", file=sys.stderr)
            figures[name] = f"failed: {str(error).splitlines()[0][:120]}"
    return figures


@contextlib.contextmanager
def _compiled_layers() -> Iterator[None]:
    """A tower's layers are alike, so one is compiled for all."""
    plain = Network.__init__

    def compiled(network: Network, module: torch.nn.Module, *rest: object) -> None:
        plain(network, module, *rest)
        for layers in module.modules():
            for layer in layers if isinstance(layers, torch.nn.ModuleList) else ():
                layer.compile()

    with patch.object(Network, "__init__", compiled):
        yield


def _chosen(model: Model, backend: str) -> Choice:
    return choose(model, backend, threads=usable_cpus(), towers=("image",))


def _measure(model: Model, choice: Choice, seconds: float) -> tuple[float, float, float]:
    """Images a second, seconds to open, and the least cosine to fp32 on the probes."""
    (probes, exact), start = model.reference("image"), time.perf_counter()
    opened = Encoder.open(model, choice, threads=usable_cpus(), towers=("image",))
    to_open = time.perf_counter() - start
    with contextlib.closing(opened) as encoder, ThreadPoolExecutor(encoder.concurrency) as calls:
        ready = np.resize(probes, (encoder.batch_size("image"), *probes.shape[1:]))

        def encode(count: int) -> None:
            list(calls.map(partial(encoder.encode, "image"), [ready] * (count // len(ready))))

        per_second = rate(partial(seconds_taken, encode), seconds, len(ready) * encoder.concurrency)
        return per_second, to_open, np.vecdot(encoder.encode("image", probes), exact).min()
