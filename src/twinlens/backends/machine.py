"""What decides a runtime's speed and rounding on this machine, found without loading the runtime."""

import os
import platform
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from itertools import takewhile
from pathlib import Path

_CPU_FIELDS = ("model name", "flags", "Features", "CPU part")


def describe_machine(packages: Iterable[str]) -> list[str]:
    facts = [platform.system(), platform.machine(), *_cpu()]
    for pattern in ("nvidia[0-9]*", "dri/render*", "accel/*", "dxg"):
        facts += sorted(map(str, Path("/dev").glob(pattern)))
    with suppress(OSError):
        facts += sorted(path.read_text() for path in Path("/sys/class/drm").glob("renderD*/device/device"))
    facts += [os.environ.get(name, "unset") for name in ("CUDA_VISIBLE_DEVICES", "ONEDNN_MAX_CPU_ISA")]
    for package in sorted(packages):
        with suppress(metadata.PackageNotFoundError):
            facts.append(f"{package} {metadata.version(package)}")
    return facts


def needs_narrow_int8() -> bool:
    """Without VNNI, an x86 processor adds each two int8 products in 16 bits."""
    return is_x86_without("_vnni")


def is_x86_without(flag: str) -> bool:
    return platform.machine() in ("x86_64", "AMD64") and not any(flag in line for line in _cpu())


def _cpu() -> list[str]:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return [line for line in takewhile(str.strip, lines) if line.startswith(_CPU_FIELDS)]
    return []
