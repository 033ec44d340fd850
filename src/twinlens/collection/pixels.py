"""Small squares of pictures' pixels, and whether two of them show the same picture."""

import asyncio

import numpy as np
from numpy.typing import NDArray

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
        return np.tensordot(_TO_YCC, asyncio.run(self.decode(data, ())), (1, 2))


def is_same_picture(first: Floats, second: Floats, least_side: int) -> bool:
    return bool(abs(first - second).max() < 40)
