"""Ask OpenCL for a GPU before Arm NN does, since Arm NN can abort the process when there is none."""

import ctypes
from contextlib import suppress
from ctypes import byref, c_size_t, c_uint32, c_uint64, c_void_p

from twinlens.wire.errors import Code, ServiceError

# The names that Arm's Compute Library tries, in its order.
LIBRARIES = ("libOpenCL.so", "libGLES_mali.so", "libmali.so")
DEVICE_TYPE_GPU = 1 << 2
DEVICE_NAME = 0x102B
DRIVER_VERSION = 0x102D


def _library() -> ctypes.CDLL:
    for name in LIBRARIES:
        with suppress(OSError, AttributeError):
            library = ctypes.CDLL(name)
            library["clGetPlatformIDs"]  # Some builds of libmali have no OpenCL in them.
            return library
    raise ServiceError(
        Code.SETUP, f"GpuAcc needs OpenCL: install the board's Mali driver as one of {', '.join(LIBRARIES)}"
    )


def gpu() -> str:
    """The name and driver version of the GPU that Arm NN will use: the first one on the first platform."""
    opencl = _library()
    platform, device = c_void_p(), c_void_p()
    if opencl.clGetPlatformIDs(c_uint32(1), byref(platform), None) or opencl.clGetDeviceIDs(
        platform, c_uint64(DEVICE_TYPE_GPU), c_uint32(1), byref(device), None
    ):
        raise ServiceError(
            Code.SETUP,
            "OpenCL finds no GPU for GpuAcc: check that /dev/mali0 exists and this user may open it",
        )

    def info(key: int) -> str:
        text = ctypes.create_string_buffer(1024)
        opencl.clGetDeviceInfo(device, c_uint32(key), c_size_t(len(text)), text, None)
        return text.value.decode(errors="replace")

    return f"{info(DEVICE_NAME)} {info(DRIVER_VERSION)}"
