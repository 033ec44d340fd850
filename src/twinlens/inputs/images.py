"""Images to the pixels that a model takes."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from twinlens.errors import Code, ServiceError
from twinlens.inputs.limits import MAX_PIXELS
from twinlens.model.spec import ImageSpec


class ImagePreprocessor:
    def __init__(self, spec: ImageSpec, max_pixels: int = MAX_PIXELS) -> None:
        self._spec = spec
        self._max_pixels = max_pixels

    def from_bytes(self, data: bytes) -> NDArray[np.uint8]:
        try:
            image = Image.open(io.BytesIO(data), formats=["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"])
            return self._fit(ImageOps.exif_transpose(image))
        except Exception:
            raise ServiceError(Code.INVALID, "not an image, or a truncated or damaged one") from None

    def from_array(self, array: NDArray[Any]) -> NDArray[np.uint8]:
        try:
            return self._fit(Image.fromarray(array if array.dtype == np.uint8 else np.uint8(array * 255 + 0.5)))
        except Exception:
            raise ServiceError(Code.INVALID, "an image array must be HxW, HxWx3 or HxWx4") from None

    def _fit(self, image: Image.Image) -> NDArray[np.uint8]:
        size, resample = (self._spec.size,) * 2, Image.Resampling[self._spec.filter.upper()]
        image = image.convert("RGB")
        squash = self._spec.resize == "squash"
        return np.array(image.resize(size, resample) if squash else ImageOps.fit(image, size, resample))
