"""NumPy arrays in a document's `tensor` and `embedding`."""

import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import Code, ServiceError

_NUMERIC_DTYPE = re.compile(r"[<>|=]?(b1|[iu][1248]|f[248])")


def write_array(field: Any, array: NDArray[Any]) -> None:
    field.Clear()
    field.cls_name = "numpy"
    field.dense.buffer = array.tobytes()
    field.dense.shape.extend(array.shape)
    field.dense.dtype = array.dtype.str


def read_array(field: Any) -> NDArray[Any]:
    """A view of the buffer. Nothing is allocated on the word of the shape."""
    if field.WhichOneof("content") != "dense":
        raise ServiceError(Code.INVALID, "a tensor must be a dense array")
    dense = field.dense
    if not _NUMERIC_DTYPE.fullmatch(dense.dtype):
        raise ServiceError(Code.INVALID, f"a tensor must hold real numbers, not {dense.dtype[:20]!r}")
    if len(dense.shape) > 8:
        raise ServiceError(Code.INVALID, f"a tensor has {len(dense.shape)} dimensions")
    shape, dtype, buffer = tuple(dense.shape), np.dtype(dense.dtype), dense.buffer
    if math.prod(shape) * dtype.itemsize != len(buffer):
        raise ServiceError(Code.INVALID, f"a {dtype} tensor of shape {shape} came with {len(buffer)} bytes")
    return np.frombuffer(buffer, dtype).reshape(shape if buffer else 0)
