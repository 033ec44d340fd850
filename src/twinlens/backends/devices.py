"""The names of the back ends, and what is known of each one's device without loading its runtime."""

import re
from dataclasses import dataclass
from enum import Enum

from twinlens.wire.errors import Code, ServiceError

Kind = Enum("Kind", "CPU CUDA TENSORRT COREML MPS INTEL_GPU INTEL_NPU MALI ROCKCHIP")
# Each device by its usual SPEC, with its kind and a pattern for its names. A runtime's first is its default.
DEVICES = {
    "openvino:CPU": (Kind.CPU, "CPU"),
    "openvino:GPU": (Kind.INTEL_GPU, r"GPU(\.\d+)?"),
    "openvino:NPU": (Kind.INTEL_NPU, r"NPU(\.\d+)?"),
    "onnxruntime:cpu": (Kind.CPU, "cpu"),
    "onnxruntime:cuda:0": (Kind.CUDA, r"cuda(:\d+)?"),
    "onnxruntime:tensorrt:0": (Kind.TENSORRT, r"tensorrt(:\d+)?"),
    "onnxruntime:coreml": (Kind.COREML, "coreml"),
    "torch:cpu": (Kind.CPU, "cpu"),
    "torch:cuda:0": (Kind.CUDA, r"cuda(:\d+)?"),
    "torch:mps": (Kind.MPS, "mps"),
    "armnn": (Kind.MALI, "(?i)(GpuAcc)?"),
    "armnn:CpuAcc": (Kind.CPU, "(?i)CpuAcc"),
    "armnn:CpuRef": (Kind.CPU, "(?i)CpuRef"),
    "rknn": (Kind.ROCKCHIP, ".*"),
}
_ON_THE_PROCESSOR = ("openvino:CPU", "onnxruntime:cpu")
# The names that stand for the best of several back ends. TensorRT, CoreML and Intel's NPU take minutes to compile.
AUTOMATIC = {
    "auto": ("rknn", "armnn", "torch:cuda:0", "onnxruntime:cuda:0", "openvino:GPU", *_ON_THE_PROCESSOR),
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

    @property
    def is_precompiled(self) -> bool:
        """Whether it runs only the towers for which the model has a file that was compiled beforehand."""
        return self.kind in (Kind.MALI, Kind.ROCKCHIP)

    def __str__(self) -> str:
        return f"{self.runtime}:{self.device}" if self.device else self.runtime


def parse_backend(spec: str) -> BackendSpec:
    """Read a SPEC such as "openvino:CPU" or "onnxruntime:cuda:0"."""
    runtime, _, device = spec.strip().partition(":")
    known = [usual for usual in DEVICES if usual.partition(":")[0] == runtime]
    for kind, pattern in (DEVICES[usual] for usual in known):
        if re.fullmatch(pattern, device := device or known[0].partition(":")[2]):
            return BackendSpec(runtime, device, kind)
    raise ServiceError(
        Code.SETUP, f"unknown back end {spec!r}: use {', '.join(known or AUTOMATIC | DEVICES)}"
    )
