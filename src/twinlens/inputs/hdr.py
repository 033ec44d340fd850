"""PQ and HLG pictures to sRGB. Read as if they were sRGB already, they look grey and washed out."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

# The key in a picture's `info`, and those within it, are pillow-heif's. Their values are the codes of ITU-T H.273.
NCLX, PRIMARIES, TRANSFER = "nclx_profile", "color_primaries", "transfer_characteristics"
_PQ, _HLG = 16, 18
# Linear BT.2020 and Display P3 to linear sRGB.
_TO_SRGB = {
    9: ((1.6605, -0.5876, -0.0728), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1187)),
    12: ((1.2249, -0.2249, 0), (-0.0421, 1.0421, 0), (-0.0196, -0.0786, 1.0983)),
}
# The brightness of white paper, from ITU-R BT.2408.
_WHITE_NITS = 203
# Light up to this share of white is kept as it is. All that is brighter is compressed into the rest.
_KNEE = 0.6


@dataclass(frozen=True)
class ToneMap:
    """Is used like one of ImageCms's transforms."""

    transfer: int
    primaries: int
    input_mode = "RGB"

    def apply(self, image: Image.Image) -> Image.Image:
        signal = np.asarray(image, np.float32) / 255
        nits = _pq_nits(signal) if self.transfer == _PQ else _hlg_nits(signal)
        matrix = np.array(_TO_SRGB.get(self.primaries, np.eye(3)), np.float32)
        light = (nits @ matrix.T / _WHITE_NITS).clip(0)
        # One factor for the three channels keeps the hue.
        over = (light.max(axis=2, keepdims=True) - _KNEE).clip(0)
        light *= (_KNEE + over / (1 + over / (1 - _KNEE))) / (_KNEE + over)
        srgb = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
        return Image.fromarray((255 * srgb).round().astype(np.uint8))


def tone_map_of(image: Image.Image) -> ToneMap | None:
    codes = image.info.get(NCLX, {})
    return ToneMap(codes[TRANSFER], codes[PRIMARIES]) if codes.get(TRANSFER) in (_PQ, _HLG) else None


def _pq_nits(signal: NDArray[np.floating]) -> NDArray[np.floating]:
    root = signal ** (1 / 78.84375)
    return 10_000 * ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)


def _hlg_nits(signal: NDArray[np.floating]) -> NDArray[np.floating]:
    """As on BT.2100's reference display of 1,000 nits."""
    upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = np.where(signal <= 0.5, signal**2 / 3, upper)
    return 1000 * scene * (scene @ np.array([[0.2627], [0.678], [0.0593]], np.float32)) ** 0.2
