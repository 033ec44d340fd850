"""The compiled shim: where it lives, and the C signatures of shim.cpp."""

import ctypes
import hashlib
import sys
from ctypes import POINTER, c_bool, c_char_p, c_int, c_size_t, c_uint32, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from twinlens.wire.errors import Code, ServiceError

SOURCE = Path(__file__).with_name("shim.cpp")
BUILD_COMMAND = "python -m twinlens.backends.armnn.build"


class LoadOptions(ctypes.Structure):
    _fields_ = (
        ("path", c_char_p),
        ("device", c_char_p),
        ("cache_file", c_char_p),
        ("threads", c_uint32),
        ("tflite", c_bool),
        ("fp16", c_bool),
        ("fast_math", c_bool),
        ("save_cache", c_bool),
    )


class TensorDescription(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("type", c_char_p),
        ("rank", c_uint32),
        ("shape", c_uint32 * 8),
        ("is_input", c_bool),
    )


SIGNATURES: dict[str, list[Any]] = {
    "twinlens_version": [],
    "twinlens_log": [c_int],
    "twinlens_open_runtime": [c_int, c_char_p, POINTER(c_void_p)],
    "twinlens_close_runtime": [c_void_p],
    "twinlens_has_device": [c_void_p, c_char_p, POINTER(c_bool)],
    "twinlens_load": [c_void_p, POINTER(LoadOptions), POINTER(c_void_p)],
    "twinlens_unload": [c_void_p],
    "twinlens_computes_in_fp16": [c_void_p],
    "twinlens_tensor_count": [c_void_p],
    "twinlens_describe": [c_void_p, c_size_t, POINTER(TensorDescription)],
    "twinlens_run": [c_void_p, POINTER(c_void_p)],
}


def library_path() -> Path:
    """In the Python environment, and named after the source so that an upgrade never meets an old build."""
    digest = hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:12]
    return Path(sys.prefix) / "lib" / f"libtwinlens-armnn-{digest}.so"


@cache
def library() -> ctypes.CDLL:
    path = library_path()
    if not path.exists():
        raise ServiceError(
            Code.SETUP, f"The Arm NN shim is not built: install Arm NN, then run `{BUILD_COMMAND}`"
        )
    try:
        shim = ctypes.CDLL(str(path))
    except OSError as error:
        raise ServiceError(
            Code.SETUP, f"Arm NN does not load ({error}): install it, then run `{BUILD_COMMAND}` again"
        ) from error
    for name, arguments in SIGNATURES.items():
        function = getattr(shim, name)
        function.argtypes, function.restype = arguments, c_char_p
    shim.twinlens_tensor_count.restype = c_size_t
    shim.twinlens_computes_in_fp16.restype = c_bool
    shim.twinlens_log(-1)  # Failures come back as messages, which the log would repeat.
    return shim


def version() -> str:
    return library().twinlens_version().decode()


def require(failure: bytes | None, code: Code, what: str) -> None:
    """Raise the message that a shim function returned, if any, as one line."""
    if failure is not None:
        raise ServiceError(code, f"{what}: {' '.join(failure.decode(errors='replace').split())}")
