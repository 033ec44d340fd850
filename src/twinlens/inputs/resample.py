"""Pillow's resampling. On x86 a vectorised library does it several times sooner, to within rounding."""

import platform

import PIL
from PIL import Image

from twinlens.inputs.orientation import Box

Size = tuple[int, int]

# The library has no wheel for Linux on Arm. It reads Pillow's own structures, which a later Pillow may change.
VECTORISED = platform.machine() == "x86_64" and PIL.__version__.startswith(("12.", "13."))
_CONVOLUTIONS = {"bilinear": "bilinear", "bicubic": "catmull_rom", "lanczos": "lanczos3"}


def resample(rgb: Image.Image, box: Box, size: Size, filter_name: str) -> Image.Image:
    """Resize a box of pixels along one axis. Given both axes, each library may take either first."""
    if not (VECTORISED and filter_name in _CONVOLUTIONS):
        return rgb.resize(size, Image.Resampling[filter_name.upper()], box)
    from cykooz_resizer import CropBox, FilterType, ResizeAlg, ResizeOptions, Resizer

    left, top, right, bottom = box
    convolution = ResizeAlg.convolution(FilterType[_CONVOLUTIONS[filter_name]])
    options = ResizeOptions(convolution, False, CropBox(left, top, right - left, bottom - top))
    Resizer().resize_pil(rgb, resized := Image.new("RGB", size, None), options)
    return resized
