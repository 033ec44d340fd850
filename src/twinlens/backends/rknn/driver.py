"""Rockchip's librknnrt through ctypes. Only this module knows its structures and its habits."""

import ctypes
import logging
import os
import re
from collections.abc import Sequence
from ctypes import POINTER, c_char, c_char_p, c_float, c_int, c_int8, c_int32, c_uint8, c_uint32, c_void_p
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from twinlens.backends.precompiled import Tensor
from twinlens.wire.errors import Code, ServiceError

log = logging.getLogger(__name__)

LIBRARY = "librknnrt.so"
OLDEST = (2, 3)
INSTALL = "install version {}.{} or newer".format(*OLDEST)
# Without this flag the library raises the whole process to nice -19.
KEEP_PRIORITY = 0x2000
MAX_RANK = 16
NHWC = 1
QUERY_COUNTS, QUERY_INPUT, QUERY_VERSIONS, QUERY_CUSTOM_STRING, QUERY_SHAPES = 0, 1, 5, 7, 13
# In the order of the library's type codes.
DTYPES = ("float32", "float16", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "bool")
UPDATE = "update librknnrt and the rknpu kernel driver, or export the model again"
FAILURES = {
    -1: "the call failed; check that the rknpu kernel driver is loaded and see its log",
    -2: "the NPU timed out",
    -3: "no NPU is available; load the rknpu kernel driver, and give containers /dev/dri",
    -4: "the NPU is out of memory; use a smaller model or fewer cores",
    -5: "a parameter is invalid",
    -6: "the file is not a model that this librknnrt reads; update it, or export the model again",
    -7: "the context is invalid",
    -8: "the input is invalid",
    -9: "the output is invalid",
    -10: "librknnrt does not match the rknpu kernel driver; update both",
    -11: f"the model was precompiled for another driver; {UPDATE}",
    -12: f"the driver lacks the model's optimisation level; {UPDATE}",
    -13: "the model was compiled for another SoC; export it for this one",
}

# As wide as a pointer.
Handle = ctypes.c_size_t
Shape = tuple[int, ...]


class Counts(ctypes.Structure):
    _fields_ = (("inputs", c_uint32), ("outputs", c_uint32))


class Attributes(ctypes.Structure):
    _fields_ = (
        ("index", c_uint32),
        ("rank", c_uint32),
        ("shape", c_uint32 * MAX_RANK),
        ("name", c_char * 256),
        ("elements", c_uint32),
        ("size", c_uint32),
        ("layout", c_int),
        ("type", c_int),
        ("quantisation", c_int),
        ("fraction_length", c_int8),
        ("zero_point", c_int32),
        ("scale", c_float),
        ("width_stride", c_uint32),
        ("size_with_stride", c_uint32),
        ("pass_through", c_uint8),
        ("height_stride", c_uint32),
    )


class ShapeList(ctypes.Structure):
    _fields_ = (
        ("index", c_uint32),
        ("count", c_uint32),
        ("layout", c_int),
        ("name", c_char * 256),
        ("shapes", c_uint32 * MAX_RANK * 512),
        ("rank", c_uint32),
    )


class Input(ctypes.Structure):
    _fields_ = (
        ("index", c_uint32),
        ("buffer", c_void_p),
        ("size", c_uint32),
        ("pass_through", c_uint8),
        ("type", c_int),
        ("layout", c_int),
    )


class Output(ctypes.Structure):
    _fields_ = (
        ("want_float", c_uint8),
        ("preallocated", c_uint8),
        ("index", c_uint32),
        ("buffer", c_void_p),
        ("size", c_uint32),
    )


SIGNATURES: dict[str, list[Any]] = {
    "rknn_init": [POINTER(Handle), c_char_p, c_uint32, c_uint32, c_void_p],
    "rknn_dup_context": [POINTER(Handle), POINTER(Handle)],
    "rknn_destroy": [Handle],
    "rknn_set_core_mask": [Handle, c_int],
    "rknn_query": [Handle, c_int, c_void_p, c_uint32],
    "rknn_set_input_shapes": [Handle, c_uint32, POINTER(Attributes)],
    "rknn_inputs_set": [Handle, c_uint32, POINTER(Input)],
    "rknn_run": [Handle, c_void_p],
    "rknn_outputs_get": [Handle, c_uint32, POINTER(Output), c_void_p],
    "rknn_outputs_release": [Handle, c_uint32, POINTER(Output)],
}


@cache
def library() -> ctypes.CDLL:
    try:
        rknn = ctypes.CDLL(LIBRARY)
    except OSError as error:
        raise ServiceError(
            Code.SETUP,
            f"RKNN does not load ({error}): put Rockchip's {LIBRARY} in /usr/lib or on LD_LIBRARY_PATH",
        ) from error
    for name, arguments in SIGNATURES.items():
        if not hasattr(rknn, name):
            raise ServiceError(Code.SETUP, f"{LIBRARY} is too old, as it lacks {name}: {INSTALL}")
        getattr(rknn, name).argtypes = arguments
    return rknn


class DriverError(ServiceError):
    """A call failed. The fault is this device's, so another replica may still do the work."""


def _call(name: str, *arguments: object) -> None:
    if status := getattr(library(), name)(*arguments):
        cause = FAILURES.get(status, "an unknown error")
        raise DriverError(Code.UNAVAILABLE, f"{name} returned {status}: {cause}")


def _graph_shape(shape: Sequence[int], layout: int) -> Shape:
    """The library takes any four axes for NCHW, and reports them reordered. This undoes that."""
    if len(shape) == 4 and layout == NHWC:
        return (shape[0], shape[3], shape[1], shape[2])
    return tuple(shape)


class Context:
    """One loaded model, for one run at a time. Shapes and arrays are as in the graph that was compiled."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._attributes: list[Attributes] = []
        self._shapes: list[Shape] | None = None

    @classmethod
    def load(cls, path: Path) -> Self:
        handle = Handle()
        # A size of 0 says that the second argument is a path.
        _call("rknn_init", handle, os.fsencode(path), 0, KEEP_PRIORITY, None)
        return cls(handle)

    def duplicate(self) -> Self:
        """Another context on the same weights. Close it before this one."""
        handle = Handle()
        _call("rknn_dup_context", self._handle, handle)
        return type(self)(handle)

    def check_version(self) -> None:
        """Boards ship with older libraries, which load a newer toolkit's files with no more than a warning."""
        versions = ctypes.create_string_buffer(512)  # the library's, then the kernel driver's
        self._query(QUERY_VERSIONS, versions)
        found = re.match(r"(\d+)\.(\d+)\S*", versions.value.decode(errors="replace"))
        if found and (int(found[1]), int(found[2])) < OLDEST:
            raise ServiceError(Code.SETUP, f"{LIBRARY} is version {found[0]}, which is too old: {INSTALL}")

    def pin(self, core: int) -> None:
        try:
            _call("rknn_set_core_mask", self._handle, 1 << core)
        except DriverError as error:
            log.warning("NPU core %d cannot be reserved, so the library will choose one: %s", core, error)

    def custom_string(self) -> str:
        text = ctypes.create_string_buffer(1024)
        self._query(QUERY_CUSTOM_STRING, text)
        return text.value.decode(errors="replace")

    def inputs(self) -> list[Tensor]:
        """In the order that `run` takes them, at their default shapes."""
        tensors = []
        for found in self._input_attributes():
            name = found.name.decode()
            if found.type not in range(len(DTYPES)):
                raise ServiceError(Code.SETUP, f"The input {name} has the unsupported RKNN type {found.type}")
            shape = _graph_shape(found.shape[: found.rank], found.layout)
            tensors.append(Tensor(name, shape, np.dtype(DTYPES[found.type])))
        return tensors

    def listed_shapes(self) -> list[Shape]:
        """The shapes of the first input, if the model was compiled for a list of them."""
        found = ShapeList(index=0)
        try:
            self._query(QUERY_SHAPES, found)
        except DriverError:  # This is how the library says that the shape is fixed.
            return []
        return [_graph_shape(shape[: found.rank], found.layout) for shape in found.shapes[: found.count]]

    def select_shapes(self, shapes: list[Shape]) -> None:
        """For a model with listed shapes: which of them the inputs have from now on."""
        if shapes == self._shapes:
            return
        self._shapes = None
        chosen = (Attributes * len(shapes))(*self._input_attributes())
        for attributes, shape in zip(chosen, shapes, strict=True):
            if len(shape) == 4:
                shape, attributes.layout = (shape[0], shape[2], shape[3], shape[1]), NHWC
            attributes.shape[: len(shape)] = shape
        _call("rknn_set_input_shapes", self._handle, len(chosen), chosen)
        self._shapes = shapes

    def run(self, arrays: Sequence[NDArray[Any]]) -> NDArray[np.float32]:
        """Return the first output, flat."""
        # Always NHWC: given NCHW, the library can report success and compute nothing.
        arrays = [
            np.ascontiguousarray(np.moveaxis(array, 1, 3) if array.ndim == 4 else array) for array in arrays
        ]
        inputs = (Input * len(arrays))()
        for index, (array, attributes) in enumerate(zip(arrays, self._input_attributes(), strict=True)):
            inputs[index] = Input(
                index=index,
                buffer=array.ctypes.data,
                size=array.nbytes,
                type=DTYPES.index(array.dtype.name),
                layout=NHWC if array.ndim == 4 else attributes.layout,
            )
        _call("rknn_inputs_set", self._handle, len(inputs), inputs)
        _call("rknn_run", self._handle, None)
        output = Output(index=0, want_float=True)
        _call("rknn_outputs_get", self._handle, 1, output, None)
        try:
            return np.frombuffer(ctypes.string_at(output.buffer, output.size), np.float32).copy()
        finally:
            _call("rknn_outputs_release", self._handle, 1, output)

    def close(self) -> None:
        _call("rknn_destroy", self._handle)

    def _input_attributes(self) -> list[Attributes]:
        if not self._attributes:
            counts = Counts()
            self._query(QUERY_COUNTS, counts)
            attributes = [Attributes(index=index) for index in range(counts.inputs)]
            for found in attributes:
                self._query(QUERY_INPUT, found)
            self._attributes = attributes
        return self._attributes

    def _query(self, query: int, answer: Any) -> None:
        _call("rknn_query", self._handle, query, ctypes.byref(answer), ctypes.sizeof(answer))
