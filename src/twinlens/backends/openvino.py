"""OpenVINO on the CPU, GPU and NPU."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinlens.backends.base import Backend, Placement
from twinlens.model import Model
from twinlens.model.feed import Feed
from twinlens.model.spec import Precision, Tower


def check(device: str) -> None:
    pass


def precisions(device: str) -> tuple[Precision, ...]:
    return ("fp32",)


def open_backend(model: Model, tower: Tower, placement: Placement) -> Backend:
    return OpenVinoBackend(model, tower, placement)


class OpenVinoBackend:
    def __init__(self, model: Model, tower: Tower, placement: Placement) -> None:
        import openvino

        config = {"NUM_STREAMS": placement.threads, "INFERENCE_NUM_THREADS": placement.threads}
        self._compiled = openvino.Core().compile_model(
            model.graph(tower, placement.precision),
            placement.device,
            config | {"INFERENCE_PRECISION_HINT": "f32"},
        )
        shapes = {
            port.any_name: [d.get_length() if d.is_static else None for d in port.partial_shape]
            for port in self._compiled.inputs
        }
        self._feed = Feed(model.folder, model.spec.text, shapes)
        self.description = f"openvino:{placement.device} {placement.precision}"
        self.batch_sizes: tuple[int, ...] = (1,) if tower == "image" else (1, 2, 3, 4)
        self.concurrency = placement.threads

    def run(self, batch: NDArray[Any], *, alone: bool = False) -> NDArray[np.float32]:
        return self._compiled.create_infer_request().infer(self._feed(batch))[0]

    def close(self) -> None:
        del self._compiled
