"""The runtimes that can run a tower. A new one is a module here and a row in `RUNTIMES`."""

import importlib
import re
from dataclasses import dataclass
from typing import NamedTuple, cast

from twinlens.backends.base import Backend, Placement, Runtime
from twinlens.wire.errors import Code, ServiceError

__all__ = ["RUNTIMES", "Backend", "BackendSpec", "Placement", "Runtime", "load_runtime", "parse_backend"]


class RuntimeInfo(NamedTuple):
    # The first is the default. The module's `check` has the last word on what is present.
    devices: tuple[str, ...]
    # What the part after the runtime's name must match.
    pattern: str
    # The distributions that may provide it. A new version of one makes `auto` measure again.
    packages: tuple[str, ...] = ()


RUNTIMES = {
    "openvino": RuntimeInfo(("CPU", "GPU", "NPU"), r"CPU|(GPU|NPU)(\.\d+)?", ("openvino",)),
    "onnxruntime": RuntimeInfo(
        ("cpu", "cuda:0", "tensorrt:0", "coreml"),
        r"cpu|coreml|(cuda|tensorrt)(:\d+)?",
        ("onnxruntime", "onnxruntime-gpu"),
    ),
    "torch": RuntimeInfo(("cpu", "cuda:0", "mps"), r"cpu|mps|cuda(:\d+)?", ("torch",)),
    "armnn": RuntimeInfo(("",), r".*"),
    "rknn": RuntimeInfo(("",), r".*"),
}


@dataclass(frozen=True)
class BackendSpec:
    runtime: str
    device: str

    def __str__(self) -> str:
        return f"{self.runtime}:{self.device}" if self.device else self.runtime


def parse_backend(spec: str) -> BackendSpec:
    """Read a SPEC such as "openvino:CPU" or "onnxruntime:cuda:0"."""
    runtime, _, device = spec.strip().partition(":")
    if runtime not in RUNTIMES:
        raise ServiceError(Code.SETUP, f"unknown back end {spec!r}: use auto, {', '.join(RUNTIMES)}")
    info = RUNTIMES[runtime]
    if device and not re.fullmatch(info.pattern, device):
        known = ", ".join(f"{runtime}:{name}" for name in info.devices)
        raise ServiceError(Code.SETUP, f"unknown device in {spec!r}: use {known}")
    return BackendSpec(runtime, device or info.devices[0])


def load_runtime(name: str) -> Runtime:
    return cast(Runtime, importlib.import_module(f"{__name__}.{name}"))
