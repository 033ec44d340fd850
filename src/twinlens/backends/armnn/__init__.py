"""Arm NN, for Mali GPUs. It runs the image tower; the text tower runs on ONNX Runtime."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinlens.backends import onnxruntime, precompiled
from twinlens.backends.armnn import opencl, shim
from twinlens.backends.armnn.gpu import with_stored_work
from twinlens.backends.armnn.network import Network, Settings
from twinlens.backends.armnn.runtime import RUNTIME
from twinlens.backends.base import Backend, Placement
from twinlens.backends.devices import BackendSpec, parse_backend
from twinlens.model import Model
from twinlens.model.spec import Precision, Tower
from twinlens.wire.errors import Code, ServiceError

GPU = "GpuAcc"
# On a CPU without fp16 arithmetic, CpuAcc would quietly compute in fp32.
PRECISIONS: dict[str, tuple[Precision, ...]] = {
    GPU: ("fp32", "fp16"),
    "CpuAcc": ("fp32",),
    "CpuRef": ("fp32", "fp16"),
}
# In the order of Arm NN's LogSeverity.
LOG_LEVELS = ("trace", "debug", "info", "warning", "error")
OPTIONS = {
    "folder": None,
    "fast_math": ("false", "true"),
    "log": LOG_LEVELS,
    "tuning_level": ("0", "1", "2", "3"),
    "tuning_file": None,
}
NETWORKS = ("visual/model.armnn", "visual/model.tflite")


def check(spec: BackendSpec) -> tuple[Precision, ...]:
    device = _name(spec)
    shim.library()
    if device == GPU:
        opencl.gpu()
    if not RUNTIME.has_device(device):
        raise ServiceError(
            Code.SETUP,
            f"Arm NN {shim.version()} was built without {device}: "
            f"install a build that has it, then run `{shim.BUILD_COMMAND}`",
        )
    return PRECISIONS[device]


def open_backend(model: Model, tower: Tower, placement: Placement) -> Backend:
    options = precompiled.read_options("armnn", placement.options, OPTIONS)
    if "log" in options:
        shim.library().twinlens_log(LOG_LEVELS.index(options["log"]))
    check(placement.spec)
    if tower == "text":
        on_cpu = replace(placement, spec=parse_backend("onnxruntime:cpu"), precision="fp32", options={})
        return onnxruntime.open_backend(model, tower, on_cpu)
    path = precompiled.find_network(
        model, options.get("folder", ""), NETWORKS, "use a model that has one, or set the option armnn.folder"
    )
    settings = Settings(
        device=_name(placement.spec),
        fp16=placement.precision == "fp16",
        fast_math=options.get("fast_math") == "true",
        threads=placement.threads,
    )
    if settings.device == GPU and not placement.trial:
        file = Path(options["tuning_file"]).expanduser() if "tuning_file" in options else None
        level = int(options["tuning_level"]) if "tuning_level" in options else None
        settings = with_stored_work(path, settings, model.folder, level, file)
    return ArmnnBackend(model, path, settings)


class ArmnnBackend:
    concurrency = 1

    def __init__(self, model: Model, path: Path, settings: Settings) -> None:
        self._image = model.spec.image
        self._network = Network(path, settings)
        inputs, outputs = self._network.inputs, self._network.outputs
        if not (
            len(inputs) == len(outputs) == 1
            and inputs[0].dtype.kind == "f"
            and precompiled.takes_images(inputs[0].shape, self._image)
            and np.prod(outputs[0].shape) == inputs[0].shape[0] * model.spec.dimensions
        ):
            self._network.close()
            raise precompiled.mismatch(path, inputs + outputs, model)
        if self._network.computes_in_fp16 and not settings.fp16:
            self._network.close()
            raise ServiceError(Code.SETUP, f"{path} computes in fp16: use the precision fp16, or auto")
        self.batch_sizes: tuple[int, ...] = inputs[0].shape[:1]
        self.description = f"armnn:{settings.device} {'fp16' if settings.fp16 else 'fp32'}"

    def run(self, batch: NDArray[Any], *, alone: bool = False) -> NDArray[np.float32]:
        name, shape, dtype = self._network.inputs[0]
        pixels = precompiled.lay_out(precompiled.normalise(batch, self._image), shape).astype(
            dtype, copy=False
        )
        (vectors,) = self._network.run({name: pixels}).values()
        return vectors.reshape(len(batch), -1).astype(np.float32, copy=False)

    def close(self) -> None:
        self._network.close()


def _name(spec: BackendSpec) -> str:
    """In Arm NN's own spelling."""
    return next((name for name in PRECISIONS if name.lower() == spec.device.lower()), GPU)
