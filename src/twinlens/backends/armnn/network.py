"""One `.armnn` or `.tflite` network, loaded on one Arm NN device."""

import os
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from ctypes import c_void_p
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinlens.backends.armnn import shim
from twinlens.backends.armnn.runtime import RUNTIME, Tuning
from twinlens.backends.precompiled import Tensor
from twinlens.wire.errors import Code, ServiceError

DTYPES = {"Float32": "float32", "Float16": "float16", "Signed32": "int32", "Signed64": "int64"}


@dataclass(frozen=True)
class Settings:
    device: str
    fp16: bool = False
    fast_math: bool = False
    # For CpuAcc, where 0 leaves the choice to Arm NN.
    threads: int = 0
    # These two are for GpuAcc. The caller ties the cache's name to all that the kernels depend on.
    tuning: Tuning = field(default_factory=Tuning)
    kernel_cache: Path | None = None


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """An empty file, as Arm NN fills only one that exists. It becomes `path` if filled without error."""
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch) / path.name
        draft.touch()
        yield draft
        if draft.stat().st_size:
            draft.replace(path)


class Network:
    """Safe to share between threads. Runs of one network take turns; different networks run at once."""

    def __init__(self, path: Path, settings: Settings) -> None:
        self._shim = shim.library()
        self._lock = threading.Lock()
        self._handle = c_void_p()
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        # Inputs and outputs together, in the shim's order, each with whether it is an input.
        self._bindings: list[tuple[Tensor, bool]] = []
        with ExitStack() as resources:
            runtime = resources.enter_context(RUNTIME.use(settings.tuning))
            resources.callback(self._unload)
            self._load_with_cache(runtime, path, settings)
            self._describe(path)
            self.computes_in_fp16: bool = self._shim.twinlens_computes_in_fp16(self._handle)
            self._resources = resources.pop_all()

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        """Inputs and outputs go by name."""
        # Arm NN gets bare pointers, so any mismatch would be a wrong answer and not an error.
        given = {Tensor(name, array.shape, array.dtype) for name, array in inputs.items()}
        if given != set(self.inputs):
            takes, got = (", ".join(sorted(map(str, tensors))) for tensors in (self.inputs, given))
            raise ServiceError(Code.INTERNAL, f"The network takes {takes}, not {got}")
        outputs = {tensor.name: np.empty(tensor.shape, tensor.dtype) for tensor in self.outputs}
        arrays = [
            np.require(inputs[tensor.name], requirements=("C", "A")) if is_input else outputs[tensor.name]
            for tensor, is_input in self._bindings
        ]
        buffers = (c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
        with self._lock:
            if not self._handle:
                raise ServiceError(Code.UNAVAILABLE, "The Arm NN network is closed")
            shim.require(self._shim.twinlens_run(self._handle, buffers), Code.UNAVAILABLE, "Arm NN failed")
        return outputs

    def close(self) -> None:
        """Wait for the run in progress, and unload."""
        with self._lock:
            self._resources.close()

    def _load_with_cache(self, runtime: c_void_p, path: Path, settings: Settings) -> None:
        cache = settings.kernel_cache
        if cache is None:
            self._load(runtime, path, settings)
            return
        if cache.exists():
            try:
                self._load(runtime, path, settings, cache)
            except ServiceError:
                # The cache may be damaged. If the network is at fault, compiling it will say so.
                cache.unlink(missing_ok=True)
        if not self._handle:
            with new_file(cache) as draft:
                self._load(runtime, path, settings, draft, save=True)

    def _load(
        self, runtime: c_void_p, path: Path, settings: Settings, cache: Path | None = None, save: bool = False
    ) -> None:
        options = shim.LoadOptions(
            path=os.fsencode(path),
            device=settings.device.encode(),
            cache_file=os.fsencode(cache or ""),
            threads=settings.threads,
            tflite=path.suffix == ".tflite",
            fp16=settings.fp16,
            fast_math=settings.fast_math,
            save_cache=save,
        )
        with RUNTIME.lock:
            failure = self._shim.twinlens_load(runtime, options, self._handle)
        shim.require(failure, Code.SETUP, f"Arm NN {shim.version()} cannot load {path} on {settings.device}")

    def _describe(self, path: Path) -> None:
        for index in range(self._shim.twinlens_tensor_count(self._handle)):
            found = shim.TensorDescription()
            failure = self._shim.twinlens_describe(self._handle, index, found)
            shim.require(failure, Code.SETUP, f"{path} has a tensor without a fixed shape")
            name, kind = found.name.decode(), found.type.decode()
            if kind not in DTYPES:
                raise ServiceError(
                    Code.SETUP, f"{name} in {path} is {kind}: convert it with float inputs and outputs"
                )
            tensor = Tensor(name, tuple(found.shape[: found.rank]), np.dtype(DTYPES[kind]))
            side = self.inputs if found.is_input else self.outputs
            if any(name == other.name for other in side):
                raise ServiceError(
                    Code.SETUP, f"{path} has two tensors named {name!r}: give each its own name"
                )
            side.append(tensor)
            self._bindings.append((tensor, found.is_input))

    def _unload(self) -> None:
        handle, self._handle = self._handle, c_void_p()
        if handle:
            with RUNTIME.lock:
                shim.require(self._shim.twinlens_unload(handle), Code.INTERNAL, "Arm NN failed")
