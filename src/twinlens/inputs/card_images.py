"""Decodes and resizes large JPEGs on an NVIDIA card. Only a decoder's process imports this."""

import functools
import io
import math
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from nvidia import nvimgcodec
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from twinlens import probes
from twinlens.inputs import jpeg
from twinlens.inputs.colour import Colours
from twinlens.inputs.images import ImagePreprocessor
from twinlens.inputs.orientation import Box
from twinlens.inputs.spec import ImageSpec

# Below this the host takes a few milliseconds. Above it, the picture would take over 1 GB of the card.
_LEAST_PIXELS, _MOST_PIXELS = 2_000_000, 52_000_000
# Of a picture at the host's reduced scale. A filter's weights are worked out from a square of that side.
_LONGEST_SIDE = 4096
# The towers must still fit when they are loaded again.
_LEAST_FREE_BYTES = 8 << 30
# In levels, from the host's pixels on the probes.
_MEAN_DIFFERENCE, _GREATEST_DIFFERENCE = 1.0, 12
_CPU_ONLY = -99999  # NVIMGCODEC_DEVICE_CPU_ONLY


class CardPreprocessor(ImagePreprocessor):
    """Headers, limits, the view, orientation and profiles are the host's. One picture at a time, on one thread.

    The device "cpu" runs the same steps through the library's own software decoder.
    """

    def __init__(self, spec: ImageSpec, max_pixels: int, device: str) -> None:
        super().__init__(spec, max_pixels)
        self._device = torch.device(device)
        index, kind = _CPU_ONLY, nvimgcodec.BackendKind.CPU_ONLY
        if self._device.type == "cuda":
            # The library's other decoders work on the processor, or on the cores that the towers need.
            index, kind = self._device.index or 0, nvimgcodec.BackendKind.HW_GPU_ONLY
            torch.cuda.set_device(index)
            if torch.cuda.mem_get_info()[0] < _LEAST_FREE_BYTES:
                raise MemoryError(f"less than {_LEAST_FREE_BYTES >> 30} GiB of its memory is free")
        self._decoder = nvimgcodec.Decoder(index, 1, [nvimgcodec.Backend(kind)])
        self._unturned = nvimgcodec.DecodeParams(apply_exif_orientation=False)
        self._decoded: Any = None
        self._file: bytes | None = None
        self.taken = 0

    def verify(self) -> None:
        """Raise unless the card takes the probes, in each usual subsampling, and gives the host's pixels."""
        host = ImagePreprocessor(self._spec)
        for index, photo in enumerate(probes.PHOTOS):
            file, size = io.BytesIO(), ((2403, 1801), (1536, 2048))[index % 2]
            Image.open(photo).convert("RGB").resize(size).save(file, "JPEG", subsampling=index % 3)
            taken, pixels = self.taken, self.from_bytes(file.getvalue())
            if self.taken == taken:
                raise RuntimeError("it has no hardware JPEG decoder, or that refused a probe")
            difference = np.abs(pixels.astype(int) - host.from_bytes(file.getvalue()))
            if difference.mean() > _MEAN_DIFFERENCE or difference.max() > _GREATEST_DIFFERENCE:
                raise RuntimeError(f"its pixels differ from the host's by up to {difference.max()} levels")

    def _load(self, image: Image.Image, data: bytes, full_size: tuple[int, int]) -> None:
        fits = _LEAST_PIXELS <= math.prod(full_size) <= _MOST_PIXELS and max(image.size) <= _LONGEST_SIDE
        takes = fits and isinstance(image, JpegImageFile) and jpeg.is_plain(image, data)
        self._file, self._full_size = data if takes else None, full_size
        if not takes:
            image.load()

    def _resize(self, image: Image.Image, colours: Colours, box: Box, background: str) -> Image.Image:
        file, self._file = self._file, None
        if file and isinstance(image, JpegImageFile) and not colours.converts_first:
            with suppress(Exception):  # the host has the last word on any file
                resized = self._shrink(self._decode(file), image, box)
                self.taken += 1
                return resized
        if file:
            image.load()
        return super()._resize(image, colours, box, background)

    def _decode(self, file: bytes) -> torch.Tensor:
        """A hardware decoder has been seen to report a picture that it never wrote. Zeroes give that away."""
        if self._decoded is not None:
            self._view_of(self._decoded).zero_()
        self._wait()  # nor does it always keep to its stream
        decoded = self._decoder.decode(file, image=self._decoded, params=self._unturned)
        self._wait()
        if decoded is None:
            raise ValueError
        self._decoded, pixels = decoded, self._view_of(decoded)
        if pixels.shape != (*self._full_size[::-1], 3) or not pixels.flatten(1).amax(1).all():
            raise ValueError
        return pixels

    def _shrink(self, pixels: torch.Tensor, image: JpegImageFile, box: Box) -> Image.Image:
        """As the host does it: averaged to the scale at which it would decode, then across, then down."""
        scale = round(self._full_size[0] / image.width)
        planes = torch.nn.functional.avg_pool2d(pixels.permute(2, 0, 1).float(), scale, ceil_mode=True)
        (width, height), how = self._resized_size(image.size), (self._spec.filter, self._device)
        planes = (planes @ _weights(image.width, box[0], box[2], width, *how)).round().clamp(0, 255)
        planes = (_weights(image.height, box[1], box[3], height, *how).T @ planes).round().clamp(0, 255)
        return Image.fromarray(planes.permute(1, 2, 0).byte().cpu().numpy())

    def _view_of(self, decoded: Any) -> torch.Tensor:
        source = decoded if self._device.type == "cuda" else np.asarray(decoded)
        return torch.as_tensor(source, device=self._device)

    def _wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()


@functools.lru_cache(maxsize=32)
def _weights(side: int, start: float, end: float, new_side: int, name: str, device: Any) -> torch.Tensor:
    """[side, new_side]: what Pillow's filter makes of each lone pixel."""
    lone_pixels = Image.fromarray(np.eye(side, dtype=np.float32))
    resized = lone_pixels.resize((new_side, side), Image.Resampling[name.upper()], (start, 0, end, side))
    return torch.tensor(np.array(resized), device=device)
