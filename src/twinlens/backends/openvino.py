"""OpenVINO on the CPU, GPU and NPU."""

import io
import mmap
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import LifoQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinlens.backends.base import Backend, Placement
from twinlens.backends.devices import BackendSpec, Kind
from twinlens.backends.graphs import MOST_THREADS_PER_CALL, compiled, cpu_batch_sizes, own_options
from twinlens.backends.machine import OPENCL_DRIVERS, find_files, is_x86_without, needs_narrow_int8
from twinlens.model import Model
from twinlens.model.failure import as_setup_error
from twinlens.model.feed import Feed
from twinlens.model.spec import Precision, Tower
from twinlens.system.cpus import tower_threads

_FLOAT_TYPES = {"fp32": "f32", "bf16": "bf16", "fp16": "f16"}
_GPU_BATCH_SIZES = (1, 2, 4, 8, 16)
_DRIVER_VERSIONS = {Kind.INTEL_GPU: "GPU_DRIVER_VERSION", Kind.INTEL_NPU: "NPU_DRIVER_VERSION"}
_BLOB = "network.blob"
_RELEASE_SECONDS = 2.0


def check(spec: BackendSpec) -> tuple[Precision, ...]:
    with as_setup_error(f"{spec} cannot be used", "pip install openvino"):
        import openvino
    core = openvino.Core()
    fix = "install Intel's driver, and give this process the device under /dev/dri or /dev/accel"
    with as_setup_error(f"{spec} cannot be used", fix):
        found = [spec.device] if spec.shares_processor else core.available_devices
        # A lone GPU is listed as GPU, and several as GPU.0 and GPU.1.
        if spec.device.removesuffix(".0") not in {name.removesuffix(".0") for name in found}:
            error = RuntimeError if find_files(OPENCL_DRIVERS) else NotImplementedError
            raise error(f"OpenVINO finds only {', '.join(found)}")
    if spec.kind is Kind.INTEL_NPU:
        return ("fp16",)
    able = core.get_property(spec.device, "OPTIMIZATION_CAPABILITIES")
    known: tuple[Precision, ...] = ("fp32", "fp16", "bf16", "int8")
    return tuple(precision for precision in known if precision.upper() in able)


def variants(spec: BackendSpec, precision: Precision) -> tuple[str, ...]:
    """For int8, the type of all that lies between the linear layers."""
    if precision != "int8":
        return ("",)
    between = ("fp32", "bf16") if spec.shares_processor else ("fp16",)
    return tuple(other for other in between if other in check(spec))


def open_backend(model: Model, tower: Tower, placement: Placement) -> Backend:
    return OpenVinoBackend(model, tower, placement)


class OpenVinoBackend:
    def __init__(self, model: Model, tower: Tower, placement: Placement) -> None:
        network, threads = _Network(model, tower, placement), placement.threads
        if placement.spec.shares_processor:
            # A stream for each thread gives the most throughput, and one wide stream the quickest answer.
            self._busy = self._lone = _Streams(
                network, 1, _cpu_config(1, min(threads, MOST_THREADS_PER_CALL))
            )
            if threads > 1:
                # The streams are threads of OpenVINO's, which inherit the priority of the one that loads them.
                with tower_threads(tower, 1) as loader:
                    self._busy = loader.submit(
                        _Streams, network, threads, _cpu_config(threads, threads)
                    ).result()
            self.concurrency, sizes = threads, cpu_batch_sizes(model.spec, tower)
        else:
            self._busy = self._lone = _Streams(network, 2, {})
            self.concurrency, sizes = 2, _GPU_BATCH_SIZES
        self._feed = Feed(model.folder, model.spec.text, self._busy.shapes)
        self.batch_sizes = (self._feed.fixed_batch,) if self._feed.fixed_batch else sizes
        self.description = f"{placement.spec} {placement.precision}"

    def run(self, batch: NDArray[Any], *, alone: bool = False) -> NDArray[np.float32]:
        return (self._lone if alone else self._busy).run(self._feed(batch))

    def close(self) -> None:
        self._busy.close()
        self._lone.close()


def _cpu_config(streams: int, threads: int) -> dict[str, Any]:
    # Unpinned, as the other tower and other processes share these cores.
    return {
        "NUM_STREAMS": streams,
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,
        "ENABLE_HYPER_THREADING": True,
        "SCHEDULING_CORE_TYPE": "ANY_CORE",
    }


class _Network:
    """A tower, compiled for its device once and then mapped from the cache."""

    def __init__(self, model: Model, tower: Tower, placement: Placement) -> None:
        import openvino

        self._core, self._spec = openvino.Core(), placement.spec
        precision, variant = placement.precision, placement.variant
        self._graph = partial(
            model.graph, tower, "int8" if precision == "int8" else "fp32", narrow=needs_narrow_int8()
        )
        float_type = _FLOAT_TYPES.get(variant or precision, "f32")
        self._config = {"INFERENCE_PRECISION_HINT": float_type} | own_options("openvino", placement.options)

        # Fixed shapes compile to better code, and the NPU takes no others.
        on_cpu = self._spec.shares_processor
        single = len(cpu_batch_sizes(model.spec, tower)) == 1 if on_cpu else self._spec.kind is Kind.INTEL_NPU
        # Without a bound, a GPU allocates again at each larger batch.
        batch = 1 if single else -1 if on_cpu else openvino.Dimension(1, _GPU_BATCH_SIZES[-1])
        self._free_sizes = (batch, -1 if on_cpu else model.spec.text.context_length)

        # What one driver compiled may not run on another.
        folder = compiled(model, tower, placement, self._export, self._driver_version())
        self._blob = np.memmap(folder / _BLOB, np.uint8, "c") if folder else None
        self._release_at = 0.0

    def load(self, config: dict[str, Any]) -> Any:
        import openvino

        if self._blob is None:
            return self._compile(config)
        blob = openvino.Tensor(self._blob, shared_memory=True)
        return self._core.import_model(blob, self._spec.device, config | self._config)

    def release_pages(self) -> None:
        """A network works from a packed copy of most weights. Only a new stream or shape reads the file."""
        if self._blob is not None and (now := time.monotonic()) > self._release_at:
            self._release_at = now + _RELEASE_SECONDS
            self._blob.base.madvise(mmap.MADV_DONTNEED)  # type: ignore[union-attr]

    def _driver_version(self) -> str:
        if name := _DRIVER_VERSIONS.get(self._spec.kind):
            with suppress(RuntimeError):  # the GPU's is not in the public interface
                return str(self._core.get_property(self._spec.device, name))
        return ""

    def _compile(self, config: dict[str, Any]) -> Any:
        graph = self._core.read_model(self._graph())
        graph.reshape(
            {
                name: [self._free_sizes[axis] if size is None else size for axis, size in enumerate(shape)]
                for name, shape in _shapes(graph).items()
            }
        )
        if self._spec.shares_processor and is_x86_without("avx512f"):
            _spell_gelu_with_exp(graph)
        return self._core.compile_model(graph, self._spec.device, config | self._config)

    def _export(self, folder: Path) -> None:
        blob = io.BytesIO()
        self._compile(_cpu_config(1, 1) if self._spec.shares_processor else {}).export_model(blob)
        (folder / _BLOB).write_bytes(blob.getbuffer())


def _spell_gelu_with_exp(graph: Any) -> None:
    """The same function, as x / (1 + exp(-2u)) for x * (1 + tanh(u)) / 2. On AVX2 it takes a fifth of the time."""
    from openvino import opset13 as ops

    slope = -2 * np.sqrt(2 / np.pi)
    for node in graph.get_ops():
        if node.get_type_name() == "Gelu" and node.get_attributes().get("approximation_mode") == "TANH":
            x = node.input_value(0)
            number = x.get_element_type().to_dtype().type
            factor = ops.add(ops.multiply(ops.multiply(x, x), number(slope * 0.044715)), number(slope))
            node.output(0).replace(
                ops.divide(x, ops.add(ops.exp(ops.multiply(x, factor)), number(1))).output(0)
            )


class _Streams:
    """A loaded network, and a request for each call that it runs at once."""

    def __init__(self, network: _Network, count: int, config: dict[str, Any]) -> None:
        self._network = network
        loaded = network.load(config)
        self.shapes = _shapes(loaded)
        self._requests: LifoQueue[Any] = LifoQueue()
        for _ in range(count):
            self._requests.put(loaded.create_infer_request())

    def run(self, inputs: dict[str, NDArray[Any]]) -> NDArray[np.float32]:
        request = self._requests.get()
        try:
            # Unlike `infer`, this takes whichever stream is free, not one tied to the calling thread.
            request.start_async(inputs)
            request.wait()
            vectors = request.get_output_tensor().data.astype(np.float32)
        finally:
            self._requests.put(request)
        self._network.release_pages()
        return vectors

    def close(self) -> None:
        """Let go of the requests, which hold the network. A later call fails at once."""
        self._requests.queue[:] = [None] * len(self._requests.queue)


def _shapes(network: Any) -> dict[str, list[int | None]]:
    known = {"pixels", "ids", "embeddings"}
    return {
        (port.names & known).pop(): [
            size.get_length() if size.is_static else None for size in port.partial_shape
        ]
        for port in network.inputs
    }
