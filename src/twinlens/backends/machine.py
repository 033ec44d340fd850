"""What decides a runtime's speed and rounding on this machine, found without loading the runtime."""

import os
import platform
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path

from twinlens.backends import socs
from twinlens.backends.devices import AUTOMATIC, BackendSpec, Kind, parse_backend

ROOT = Path("/")
OPENCL_DRIVERS = "etc/OpenCL/vendors/*.icd"
_CPU_FIELDS = ("model name", "flags", "Features", "CPU part")
_DRIVER_FILES = {
    # On a PC, on a Jetson, and under WSL.
    Kind.CUDA: ("dev/nvidia[0-9]*", "dev/nvgpu", "usr/lib/wsl/lib/libcuda.so.1"),
    Kind.MALI: ("dev/mali[0-9]",),
}
_PCI_VENDORS = {Kind.CUDA: "pci:v000010DE", Kind.INTEL_GPU: "pci:v00008086"}


def describe_machine(specs: Iterable[BackendSpec]) -> list[str]:
    facts = [platform.system(), platform.machine(), *_cpu(), *_graphics_cards()]
    facts += find_files(
        *_DRIVER_FILES[Kind.CUDA], OPENCL_DRIVERS, "dev/dri/render*", "dev/accel/*", "dev/dxg"
    )
    facts += [os.environ.get(name, "unset") for name in ("CUDA_VISIBLE_DEVICES", "ONEDNN_MAX_CPU_ISA")]
    # A distribution's folder has its version in its name. importlib.metadata is slow to import and to ask.
    prefixes = tuple(f"{spec.runtime}{build}-" for spec in specs for build in ("", "_gpu"))
    installed = {path.stem for folder in sys.path for path in Path(folder).glob("*.dist-info")}
    return facts + sorted(name.replace("-", " ") for name in installed if name.startswith(prefixes))


def has_device(kind: Kind) -> bool:
    """Whether the machine has such a GPU or NPU, with a working driver or not, that the user has not hidden."""
    if kind is Kind.ROCKCHIP:
        return socs.detect() is not None
    if kind is Kind.CUDA and os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    on_the_bus = any(card.startswith(_PCI_VENDORS.get(kind, ())) for card in _graphics_cards())
    return on_the_bus or bool(find_files(*_DRIVER_FILES.get(kind, ())))


def decoding_card(backend: str) -> str:
    """The NVIDIA card that this back end may use, as torch names it, if the library to decode there is installed."""
    specs = map(parse_backend, AUTOMATIC.get(backend, [backend]))
    spec = next((spec for spec in specs if spec.kind in (Kind.CUDA, Kind.TENSORRT)), None)
    if spec and find_spec("nvidia") and find_spec("nvidia.nvimgcodec") and has_device(Kind.CUDA):
        return f"cuda:{spec.device.partition(':')[2] or 0}"
    return ""


def find_files(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in ROOT.glob(pattern))


def _graphics_cards() -> list[str]:
    """The vendor and model of each PCI device of class 3."""
    aliases = (Path(path).read_text() for path in find_files("sys/bus/pci/devices/*/modalias"))
    return sorted(alias[:22] for alias in aliases if "bc03" in alias)


def needs_narrow_int8() -> bool:
    """Without VNNI, an x86 processor adds each two int8 products in 16 bits."""
    return is_x86_without("_vnni")


def is_x86_without(flag: str) -> bool:
    return platform.machine() in ("x86_64", "AMD64") and not any(flag in line for line in _cpu())


def _cpu() -> list[str]:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return [line for line in takewhile(str.strip, lines) if line.startswith(_CPU_FIELDS)]
    return []
