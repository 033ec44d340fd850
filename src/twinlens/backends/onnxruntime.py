"""ONNX Runtime on the CPU, CUDA, TensorRT and CoreML."""

import ctypes
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinlens.backends.base import Backend, Placement
from twinlens.backends.devices import BackendSpec, Kind
from twinlens.backends.graphs import (
    MOST_THREADS_PER_CALL,
    compiled,
    compiled_folder,
    cpu_batch_sizes,
    own_options,
)
from twinlens.backends.machine import needs_narrow_int8
from twinlens.model import Model, cache
from twinlens.model.failure import as_setup_error
from twinlens.model.feed import Feed
from twinlens.model.spec import Precision, Tower

Session = Any
Providers = list[tuple[str, dict[str, str]]]

_CPU: Providers = [("CPUExecutionProvider", {})]
_GPU_FIX = "it needs NVIDIA's driver 580 or newer and `./run install cuda` (see docs/backends.md)"
# Each device's provider, and what it takes to have it.
_ACCELERATORS = {
    Kind.CUDA: ("CUDAExecutionProvider", _GPU_FIX),
    Kind.TENSORRT: ("TensorrtExecutionProvider", f"{_GPU_FIX}, and TensorRT 10"),
    Kind.COREML: ("CoreMLExecutionProvider", "CoreML needs macOS"),
}
_WHOLE = "whole.onnx"
_GPU_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)


def check(spec: BackendSpec) -> tuple[Precision, ...]:
    with as_setup_error(f"{spec} cannot be used", "pip install onnxruntime"):
        import onnxruntime
    if spec.shares_processor:
        return ("fp32", "int8")
    provider, fix = _ACCELERATORS[spec.kind]
    with as_setup_error(f"{spec} cannot be used", fix):
        if provider not in onnxruntime.get_available_providers():
            raise NotImplementedError(f"this build has no {provider}")
        if spec.kind is not Kind.COREML:
            ctypes.CDLL("libcuda.so.1")  # without the driver, ONNX Runtime would give no cause
            onnxruntime.preload_dlls()  # finds NVIDIA's libraries where pip puts them
        _session(_trivial_graph(), _options(), _providers(spec, {}))
    return ("fp32", "fp16")


def open_backend(model: Model, tower: Tower, placement: Placement) -> Backend:
    return OnnxRuntimeBackend(model, tower, placement)


class OnnxRuntimeBackend:
    def __init__(self, model: Model, tower: Tower, placement: Placement) -> None:
        self.description = f"{placement.spec} {placement.precision}"
        if placement.spec.shares_processor:
            self._busy, self._lone = _cpu_sessions(model, tower, placement)
            self.concurrency, sizes = placement.threads, cpu_batch_sizes(model.spec, tower)
        else:
            self._busy = self._lone = _accelerator_session(model, tower, placement)
            # A second call's copies overlap the first one's arithmetic.
            self.concurrency, sizes = 2, _GPU_BATCH_SIZES
        shapes = {value.name: value.shape for value in self._busy.get_inputs()}
        self._feed = Feed(model.folder, model.spec.text, shapes)
        self.batch_sizes = (self._feed.fixed_batch,) if self._feed.fixed_batch else sizes

    def run(self, batch: NDArray[Any], *, alone: bool = False) -> NDArray[np.float32]:
        return (self._lone if alone else self._busy).run(None, self._feed(batch))[0]

    def close(self) -> None:
        self._busy = self._lone = None


def _cpu_sessions(model: Model, tower: Tower, placement: Placement) -> tuple[Session, Session]:
    """One that runs each call on its caller's thread, and one that spreads a call over all threads."""
    from onnxruntime import GraphOptimizationLevel

    if given := own_options("onnxruntime", placement.options):
        raise ValueError(f"it takes no options: remove {', '.join(given)}")
    graph = partial(model.graph, tower, placement.precision, narrow=needs_narrow_int8())

    def pack(folder: Path) -> None:
        """Both sessions map the weights that are saved here, in place of each packing a copy."""
        options = _options()
        options.optimized_model_filepath = str(folder / "packed.onnx")
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        options.add_session_config_entry("session.save_external_prepacked_constant_initializers", "1")
        _session(graph(), options, _CPU)

    packed = compiled(model, tower, placement, pack)
    source, sessions = _graph_in(packed) if packed else graph(), []
    for threads in sorted({1, min(placement.threads, MOST_THREADS_PER_CALL)}):
        options = _options(threads)
        # malloc is as fast here, and keeps half as much.
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        # Beside other work, two of its threads can land on one core, where long spinning multiplies its time.
        options.add_session_config_entry("session.intra_op.spin_duration_us", "50")
        if packed:
            options.graph_optimization_level = GraphOptimizationLevel.ORT_DISABLE_ALL
        sessions.append(_session(source, options, _CPU))
    return sessions[0], sessions[-1]


def _accelerator_session(model: Model, tower: Tower, placement: Placement) -> Session:
    kind, options, settings = placement.spec.kind, _options(), {}
    # TensorRT narrows a graph itself, and can then keep its norms in fp32.
    graph = partial(model.graph, tower, "fp32" if kind is Kind.TENSORRT else placement.precision)

    def keep(folder: Path) -> None:
        """These providers read the graph at every start, and the model may drop its own."""
        if kind is Kind.COREML:  # it fails to read weights that lie outside the graph's file
            (folder / _WHOLE).write_bytes(_whole(graph()))
        else:
            for path in (built := graph(), built.with_suffix(cache.WEIGHTS)):
                shutil.copy(path, folder)

    kept = compiled(model, tower, placement, keep)
    source = _graph_in(kept) if kept else graph()
    if kind is Kind.TENSORRT:
        half = str(placement.precision == "fp16")
        settings = {"trt_fp16_enable": half, "trt_layer_norm_fp32_fallback": half}
        settings |= _tensorrt_profile(source, model.spec.text.context_length)
        store = compiled_folder(model, tower, placement)
        if cache.is_writable(model.folder) or (store.is_dir() and not placement.trial):
            settings |= {"trt_engine_cache_enable": "True", "trt_engine_cache_path": str(store)}
    elif kind is Kind.COREML:
        # CoreML leaves to the CPU much of a graph whose shapes are free.
        options.add_free_dimension_override_by_name("batch", 1)
        options.add_free_dimension_override_by_name("length", model.spec.text.context_length)
        settings = {"ModelFormat": "MLProgram"} | ({"ModelCacheDirectory": str(kept)} if kept else {})
    settings |= own_options("onnxruntime", placement.options)
    content = _whole(source) if kind is Kind.COREML and not kept else source
    return _session(content, options, _providers(placement.spec, settings))


def _graph_in(folder: Path) -> Path:
    return next(folder.glob("*.onnx"))


def _whole(graph: Path) -> bytes:
    import onnx

    with as_setup_error(f"{graph} does not fit in the one file of 2 GB that CoreML needs", "use fp16"):
        return onnx.load(graph).SerializeToString()


def _tensorrt_profile(graph: Path, context_length: int) -> dict[str, str]:
    """Without the range of each free dimension, every new shape would build an engine again."""
    from twinlens.model.graph import Graph, dimensions

    shapes = {value.name: dimensions(value) for value in Graph.load(graph, "").inputs}
    if all(isinstance(size, int) for shape in shapes.values() for size in shape):
        return {}

    def at(*free: int) -> str:
        sizes = ([free[i] if isinstance(n, str) else n for i, n in enumerate(s)] for s in shapes.values())
        return ",".join(f"{name}:{'x'.join(map(str, s))}" for name, s in zip(shapes, sizes, strict=True))

    largest = at(_GPU_BATCH_SIZES[-1], context_length)
    profile = {"min": at(1, 1), "opt": largest, "max": largest}
    return {f"trt_profile_{key}_shapes": value for key, value in profile.items()}


def _providers(spec: BackendSpec, settings: dict[str, str]) -> Providers:
    kind, index = spec.kind, spec.device.partition(":")[2]
    card = {} if kind is Kind.COREML else {"device_id": index or "0"}
    providers = [(_ACCELERATORS[kind][0], card | settings)]
    if kind is Kind.TENSORRT:  # the nodes that it cannot take stay on the same card
        providers.append((_ACCELERATORS[Kind.CUDA][0], card))
    return providers


def _options(threads: int = 1) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = threads
    # Threads spin between the nodes of one call, and sleep as soon as it ends.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _session(graph: Path | bytes, options: Any, providers: Providers) -> Session:
    import onnxruntime

    session = onnxruntime.InferenceSession(graph, options, providers, enable_fallback=0)
    # A provider that fails to load is dropped with only a warning.
    if session.get_providers()[0] != providers[0][0]:
        raise RuntimeError(f"{providers[0][0]} did not start")
    session.disable_fallback()
    return session


def _trivial_graph() -> bytes:
    from onnx import parser

    text = '<ir_version: 9, opset_import: ["": 20]> trivial (float[1] x) => (float[1] y) { y = Relu(x) }'
    return parser.parse_model(text).SerializeToString()
