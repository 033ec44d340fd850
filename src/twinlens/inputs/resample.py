"""Pillow's resampling. On x86 a vectorised library does it several times sooner, to within rounding."""

import platform

from PIL import Image

from twinlens.inputs.orientation import Box

Size = tuple[int, int]

# As in pyproject.toml: the library has no wheel for Linux on Arm.
VECTORISED = platform.machine() == "x86_64"
_CONVOLUTIONS = {"bilinear": "bilinear", "bicubic": "catmull_rom", "lanczos": "lanczos3"}


def resample(rgbx: bytes, size: Size, box: Box, new_size: Size, filter_name: str) -> bytes:
    """Resize a box of pixels along one axis. Given both axes, each library may take either first."""
    if not (VECTORISED and filter_name in _CONVOLUTIONS):
        image = Image.frombuffer("RGBX", size, rgbx)
        return image.resize(new_size, Image.Resampling[filter_name.upper()], box).tobytes()
    from cykooz_resizer import CropBox, FilterType, ImageData, PixelType, ResizeAlg, ResizeOptions, Resizer

    left, top, right, bottom = box
    convolution = ResizeAlg.convolution(FilterType[_CONVOLUTIONS[filter_name]])
    options = ResizeOptions(convolution, False, CropBox(left, top, right - left, bottom - top))
    result = ImageData(*new_size, PixelType.U8x4)
    # Its `resize_pil` would save a copy, by relying on the layout of Pillow's private structures.
    Resizer().resize(ImageData(*size, PixelType.U8x4, rgbx), result, options)
    return result.get_buffer()
