"""ONNX Runtime on the CPU, CUDA, TensorRT and CoreML."""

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
    return OnnxRuntimeBackend(model, tower, placement)


class OnnxRuntimeBackend:
    def __init__(self, model: Model, tower: Tower, placement: Placement) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(model.graph(tower, placement.precision), options)
        self._feed = Feed(
            model.folder, model.spec.text, {v.name: v.shape for v in self._session.get_inputs()}
        )
        self.description = f"onnxruntime:{placement.device} {placement.precision}"
        self.batch_sizes: tuple[int, ...] = (1,) if tower == "image" else (1, 2, 3, 4)
        self.concurrency = placement.threads

    def run(self, batch: NDArray[Any], *, alone: bool = False) -> NDArray[np.float32]:
        return self._session.run(None, self._feed(batch))[0]

    def close(self) -> None:
        del self._session
