"""Pixel arrays as images."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from twinlens.wire.errors import Code, ServiceError

# Arithmetic leaves floats a little outside 0 to 1: allow what rounds to a valid level.
_SLACK = 0.49 / 255


def array_size(array: NDArray[Any]) -> tuple[int, int]:
    """The width and height of an array that is laid out as one image."""
    shape = array.shape
    if array.size == 0:
        cause = "is empty"
    elif array.ndim == 2 or (array.ndim == 3 and shape[2] in (1, 3, 4)):
        return shape[1], shape[0]
    elif array.ndim == 3 and shape[0] in (1, 3, 4):
        cause = "seems to have its channels first"
    elif array.ndim == 4:
        cause = "seems to be a batch"
    else:
        cause = "is not an image"
    raise ServiceError(
        Code.INVALID, f"an array of shape {shape} {cause}: send each image as HxW, HxWx3 or HxWx4"
    )


def array_to_image(array: NDArray[Any]) -> Image.Image:
    if array.dtype.kind == "f":
        array = _floats_to_levels(array)
    elif array.dtype != np.uint8:
        raise ServiceError(
            Code.INVALID,
            f"an array of {array.dtype.name} has no known range: send uint8, or floats in 0 to 1",
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _floats_to_levels(array: NDArray[Any]) -> NDArray[np.uint8]:
    low, high = float(array.min()), float(array.max())
    if not np.isfinite([low, high]).all():
        raise ServiceError(Code.INVALID, "the image array holds NaN or infinity")
    if low < -_SLACK or high > 1 + _SLACK:
        raise ServiceError(
            Code.INVALID,
            f"a float image must lie in 0 to 1, but this spans {low:.4g} to {high:.4g}: "
            "send it without normalising, and values of 0 to 255 as uint8",
        )
    levels = np.multiply(array, 255, dtype=np.float32)
    return levels.round(out=levels).astype(np.uint8)
