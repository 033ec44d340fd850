"""Small squares of pictures' pixels, and whether two of them show the same picture."""

import asyncio

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from twinlens.inputs.decoders import Decoders
from twinlens.inputs.spec import ImageSpec
from twinlens.pipeline.settings import Limits
from twinlens.system.cpus import usable_cpus

Floats = NDArray[np.float32]

# The side of the squares that `is_same_picture` takes.
SIDE = 256
# From red, green and blue to JPEG's brightness and two colour differences.
_TO_YCC = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]], np.float32)


class Squares(Decoders):
    """Whole pictures squeezed into squares. Threads may share it."""

    def __init__(self, side: int, limits: Limits) -> None:
        spec = ImageSpec(side, "squash", "bilinear", mean=(0, 0, 0), std=(1, 1, 1))
        super().__init__(spec, limits.max_pixels, usable_cpus(), limits.stall_timeout)

    def read(self, data: bytes) -> Floats:
        """Brightness and two colour differences, as [3, side, side]."""
        return np.tensordot(_TO_YCC, asyncio.run(self.decode(data, ())), (1, 2)).astype(np.float32)


def is_same_picture(first: Floats, second: Floats, least_side: int) -> bool:
    """Whether they differ only as copies do. `least_side` is the shortest side of either file.

    The numbers were tuned with benchmarks/duplicates.py. Levels are out of 255.
    """
    # Colour is coarse in most files, and shifts when a copy loses its profile.
    colours = np.array([[_resized(plane, 8) for plane in each[1:]] for each in (first, second)])
    if abs(colours[0] - colours[1]).max() > 3 + 0.4 * abs(colours).max():
        return False
    # Compression and resizing leave little of anything finer than three pixels.
    side = min(max(least_side // 3, 16), SIDE)
    one, other = _resized(first[0], side), _resized(second[0], side)
    if _camera_movement(one, other) > 0.35:
        return False
    one, other = (each - _resized(_resized(each, side // 4), side) for each in (one, other))
    difference, detail = (one - other) ** 2, one**2 + other**2
    # Two dark frames or empty skies are close at every pixel, but have no detail in common.
    if difference.mean() + 0.05 > 0.1 * detail.mean():
        return False
    # A copy's errors are all over it. A moved hand or another number is in one place.
    errors = _resized(difference, side // 3) / (_resized(detail, side // 3) + 100)
    return bool(errors.max() < min(0.04 + 20 * np.quantile(errors, 0.9), 0.35))


def _camera_movement(one: Floats, other: Floats) -> float:
    """In cells, at the worst corner, of the pan, turn and zoom that best explain the difference (Lucas-Kanade)."""
    ramp = np.linspace(-1, 1, len(one))
    slopes = np.gradient((one + other) / 2)
    terms = np.array([slope * weight for slope in slopes for weight in (1, ramp, ramp[:, None])]).reshape(
        6, -1
    )
    # The damping is for pictures with too few edges to fix all six numbers.
    normal = terms @ terms.T + np.eye(6) * (0.005 * (terms**2).sum() + 1)
    return abs(np.linalg.solve(normal, terms @ (one - other).ravel())).reshape(2, 3).sum(axis=1).max()


def _resized(plane: Floats, side: int) -> Floats:
    return np.asarray(Image.fromarray(plane).resize((side, side), Image.Resampling.BILINEAR))
