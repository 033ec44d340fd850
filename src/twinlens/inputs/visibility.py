"""Whether a resized picture shows what a person would recognise in it."""

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]

# The background for what white would hide. Black details still show on it.
DARK = "#404040"
# A frame is blank if no channel spans more levels than this.
_BLANK_SPAN = 16
# The contrast of a dull photo. A frame that has it is not the start of a fade.
CLEAR_CONTRAST = 40


def is_hidden_by_white(over_white: Pixels, over_dark: Pixels) -> bool:
    """Whether over two thirds of the picture's edges, by strength, all but vanish over white."""
    shown, present = _edges(over_white), _edges(over_dark)
    return bool(present[present > 6 * shown].sum() > 2 * shown.sum())


def contrast(pixels: Pixels) -> float:
    """The standard deviation of the channel that varies most, or 0 for a blank frame."""
    channels = _channels(pixels)
    return float(channels.std(axis=(1, 2)).max()) if np.ptp(channels, axis=(1, 2)).max() > _BLANK_SPAN else 0


def _edges(pixels: Pixels) -> NDArray[np.int16]:
    channels = _channels(pixels)
    return np.concatenate([np.abs(np.diff(channels, axis=axis)).max(axis=0).ravel() for axis in (1, 2)])


def _channels(pixels: Pixels) -> NDArray[np.int16]:
    return np.ascontiguousarray(pixels.transpose(2, 0, 1), np.int16)
