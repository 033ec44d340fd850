"""The names of the back ends, and what is known of each one's device without loading its runtime."""

import re
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from twinlens.wire.errors import Code, ServiceError

Kind = Enum("Kind", "CPU CUDA TENSORRT COREML MPS INTEL_GPU INTEL_NPU MALI ROCKCHIP")


class RuntimeInfo(NamedTuple):
    # The kind of each device, by a pattern for the part of a SPEC after the runtime's name.
    kinds: dict[str, Kind]
    # What `doctor` lists. The first is the default.
    devices: tuple[str, ...]
    # The distributions that may provide it. A new version of one makes `auto` measure again.
    packages: tuple[str, ...] = ()


_CPU_AND_CUDA = {"cpu": Kind.CPU, r"cuda(:\d+)?": Kind.CUDA}
RUNTIMES = {
    "openvino": RuntimeInfo(
        {"CPU": Kind.CPU, r"GPU(\.\d+)?": Kind.INTEL_GPU, r"NPU(\.\d+)?": Kind.INTEL_NPU},
        ("CPU", "GPU", "NPU"),
        ("openvino",),
    ),
    "onnxruntime": RuntimeInfo(
        _CPU_AND_CUDA | {r"tensorrt(:\d+)?": Kind.TENSORRT, "coreml": Kind.COREML},
        ("cpu", "cuda:0", "tensorrt:0", "coreml"),
        ("onnxruntime", "onnxruntime_gpu"),
    ),
    "torch": RuntimeInfo(_CPU_AND_CUDA | {"mps": Kind.MPS}, ("cpu", "cuda:0", "mps"), ("torch",)),
    # These two runtimes check their devices' names themselves.
    "armnn": RuntimeInfo({"(?i)cpu.*": Kind.CPU, ".*": Kind.MALI}, ("",)),
    "rknn": RuntimeInfo({".*": Kind.ROCKCHIP}, ("",)),
}

_ON_THE_PROCESSOR = ("openvino:CPU", "onnxruntime:cpu")
# The names that stand for the best of several back ends. TensorRT, CoreML and Intel's NPU take minutes to compile.
AUTOMATIC = {
    "auto": ("torch:cuda:0", "onnxruntime:cuda:0", "openvino:GPU", *_ON_THE_PROCESSOR),
    "cpu": _ON_THE_PROCESSOR,
}


@dataclass(frozen=True)
class BackendSpec:
    """A runtime on one device."""

    runtime: str
    # As the runtime names it. Only pass it on: `kind` says what it is.
    device: str
    kind: Kind

    @property
    def shares_processor(self) -> bool:
        return self.kind is Kind.CPU

    @property
    def feeding_cores(self) -> int:
        """How many cores' decoding the device can take, or 0 where it is itself the limit."""
        return 16 if self.kind in (Kind.CUDA, Kind.TENSORRT) else 0

    def __str__(self) -> str:
        return f"{self.runtime}:{self.device}" if self.device else self.runtime


def parse_backend(spec: str) -> BackendSpec:
    """Read a SPEC such as "openvino:CPU" or "onnxruntime:cuda:0"."""
    runtime, _, device = spec.strip().partition(":")
    if runtime not in RUNTIMES:
        raise ServiceError(Code.SETUP, f"unknown back end {spec!r}: use {', '.join(AUTOMATIC | RUNTIMES)}")
    info = RUNTIMES[runtime]
    for pattern, kind in info.kinds.items():
        if re.fullmatch(pattern, device := device or info.devices[0]):
            return BackendSpec(runtime, device, kind)
    known = ", ".join(f"{runtime}:{name}" for name in info.devices)
    raise ServiceError(Code.SETUP, f"unknown device in {spec!r}: use {known}")
