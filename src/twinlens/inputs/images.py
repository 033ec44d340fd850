"""Images to the pixels that a model takes."""

import contextlib
import io
import math
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from twinlens.inputs import jpeg, visibility
from twinlens.inputs.arrays import array_size, array_to_image
from twinlens.inputs.colour import Colours
from twinlens.inputs.formats import Format, identify
from twinlens.inputs.limits import MAX_PIXELS, HeavyImage
from twinlens.inputs.orientation import Box, read_orientation
from twinlens.inputs.resample import Size, resample
from twinlens.inputs.spec import ImageSpec
from twinlens.inputs.visibility import Pixels
from twinlens.wire.errors import Code, ServiceError

# Resizing needs memory for each row and column, however thin the picture is.
MAX_SIDE = 100_000
# A JPEG is decoded at 1/2, 1/4 or 1/8 scale while that leaves this many pixels, each way, for each of
# the model's. With fewer, the cosine to a full decode falls below 0.999.
_OVERSAMPLING = 4
# How far the widest filter, Lanczos, looks beyond a pixel.
_FILTER_REACH = 3
# The memory that one picture may take to decode, for each pixel of the limit.
_BYTES_PER_ALLOWED_PIXEL = 6
# A picture is heavy if decoding it takes more memory than this, or goes through more pixels.
_HEAVY_BYTES, _HEAVY_PIXELS = 200_000_000, 100_000_000
# After a blank first frame, this many more are tried, as long as they have no more than _HEAVY_PIXELS in all.
_MAX_FRAMES = 250
# A later frame is drawn over copies of the earlier ones.
_BYTES_PER_LATER_PIXEL = 16


def raise_pillow_limit(max_pixels: int = MAX_PIXELS) -> None:
    """Keeps Pillow's own limit out of the way of `max_pixels`. Call it only in a process that is ours.

    The limit is process-wide. It is not switched off, since it also guards a file's tiles and later frames.
    The AVIF reader stops at half of it, which is where the limit on memory stops that format.
    """
    Image.MAX_IMAGE_PIXELS = max(max_pixels, MAX_PIXELS)
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)


class ImagePreprocessor:
    """Gives a picture as a person sees it, as uint8 [size, size, 3]. Safe to share between threads."""

    def __init__(self, spec: ImageSpec, max_pixels: int = MAX_PIXELS) -> None:
        self._spec = spec
        self._short_side = spec.size if spec.resize == "squash" else spec.short_side or spec.size
        self._as_stored, self._max_pixels = spec.resize == "immich", max_pixels
        self._max_memory = _BYTES_PER_ALLOWED_PIXEL * max(max_pixels, MAX_PIXELS)

    def from_bytes(self, data: bytes, *, light_only: bool = False) -> Pixels:
        """With `light_only`, raises `HeavyImage` in place of decoding a heavy picture or frame."""
        file_format = identify(data)

        def admit(size: Size, memory: int) -> None:
            self._check_size(size)
            self._check_memory(memory, file_format)
            if light_only and (memory > _HEAVY_BYTES or math.prod(size) > _HEAVY_PIXELS):
                raise HeavyImage

        with _explained(file_format), contextlib.closing(file_format.open(io.BytesIO(data))) as image:
            size, drafted, memory = image.size, None, 0
            if isinstance(image, JpegImageFile):
                # In one piece. libjpeg slows down near the end of each, and Pillow copies what is left over.
                image.decodermaxblock = len(data)
                memory = jpeg.coefficient_bytes(image, data)
                if not self._as_stored:
                    drafted = jpeg.draft(image, data, self._short_side * _OVERSAMPLING)
            elif isinstance(image, PngImageFile):
                _scale_colour_key(image)
            admit(size, memory + image.width * image.height * file_format.bytes_per_pixel)
            if self._as_stored:
                # A copy has only `info` to bring an orientation or a profile.
                bare = image.convert("RGB")
                bare.info = {}
                return self._fit(bare, bare.size, bare.size)
            if image.info.get("default_image"):  # an animated PNG's stand-in for old viewers
                image.seek(1)
            self._load(image, data, size)
            pixels = self._fit(image, size, drafted) if drafted else self._fit(image, image.size, image.size)
            if getattr(image, "is_animated", False) and not visibility.contrast(pixels):
                return self._after_blank_start(image, pixels, admit)
            return pixels

    def _load(self, image: Image.Image, data: bytes, full_size: Size) -> None:
        """A subclass may leave this to its `_resize`."""
        image.load()

    def _after_blank_start(
        self, image: Image.Image, best: Pixels, admit: Callable[[Size, int], None]
    ) -> Pixels:
        """The first frame that is clear, or else the one with the most contrast."""
        most, spent = 0.0, 0
        admit(image.size, math.prod(image.size) * _BYTES_PER_LATER_PIXEL)
        while most < visibility.CLEAR_CONTRAST:
            try:
                image.seek(image.tell() + 1)
            except EOFError:
                break
            spent += max(math.prod(image.size), _HEAVY_PIXELS // _MAX_FRAMES)
            if spent > _HEAVY_PIXELS:
                if most:
                    break
                raise ServiceError(
                    Code.TOO_LARGE, "the image starts with too many blank frames: send the one that you mean"
                )
            admit(image.size, math.prod(image.size) * _BYTES_PER_LATER_PIXEL)  # pages differ in size
            image.load()
            pixels = self._fit(image, image.size, image.size)
            if (contrast := visibility.contrast(pixels)) > most:
                best, most = pixels, contrast
        return best

    def from_array(self, array: NDArray[Any]) -> Pixels:
        size = array_size(array)
        self._check_size(size)
        return self._fit(array_to_image(array), size, size)

    def _check_size(self, size: Size) -> None:
        width, height = size
        if width * height > self._max_pixels:
            limit = f"{self._max_pixels:,} pixels (the max_pixels setting)"
        elif max(size) > MAX_SIDE:
            limit = f"{MAX_SIDE:,} pixels a side"
        else:
            return
        raise ServiceError(Code.TOO_LARGE, f"the image is {width}x{height}, over the limit of {limit}")

    def _check_memory(self, memory: int, file_format: Format) -> None:
        if memory > self._max_memory:
            raise ServiceError(
                Code.TOO_LARGE,
                f"the {file_format.name} image would take {memory / 1e6:,.0f} MB to decode, over the limit "
                f"of {self._max_memory / 1e6:,.0f} MB (which grows with the max_pixels setting)",
            )

    def _fit(self, image: Image.Image, full_size: Size, extent: tuple[float, float]) -> Pixels:
        """`extent` is the picture's size in the pixels of `image`, whose last ones may be partly outside."""
        # Turning comes last, when there is little left to turn.
        orientation, colours = read_orientation(image), Colours(image)
        left, top, right, bottom = orientation.stored_box(self._view(*orientation.upright_size(full_size)))
        box = (left * extent[0], top * extent[1], right * extent[0], bottom * extent[1])

        def over(background: str) -> Pixels:
            return np.asarray(
                orientation.upright(colours.finish(self._resize(image, colours, box, background)))
            )

        pixels = over("white")
        if colours.shows_background and visibility.is_hidden_by_white(pixels, dark := over(visibility.DARK)):
            return dark
        return pixels

    def _view(self, width: int, height: int) -> Box:
        """The part of the picture that the model sees, in fractions of its sides.

        Resizing just this box equals resizing and then cropping, which would blow a thin strip up.
        """
        spec = self._spec
        if spec.resize == "squash":
            return (0, 0, 1, 1)

        def span(side: int) -> tuple[float, float]:
            resized = self._short_side * side // min(width, height)
            if self._as_stored:  # in floating point, which is sometimes one less
                resized = int(side / min(width, height) * spec.size)
            margin = (resized - spec.size) / 2
            start = int(margin) if spec.crop_rounding == "floor" else round(margin)
            return start / resized, (start + spec.size) / resized

        (left, right), (top, bottom) = span(width), span(height)
        return left, top, right, bottom

    def _resize(self, image: Image.Image, colours: Colours, box: Box, background: str) -> Image.Image:
        """Across, and then down. The other order rounds and clips differently."""
        (width, height), filter_name = self._resized_size(image.size), self._spec.filter
        left, top, right, bottom = box
        reach = _FILTER_REACH * max(1, (bottom - top) / height)
        first, last = max(0, math.floor(top - reach)), min(image.height, math.ceil(bottom + reach))

        if colours.is_plain:
            narrow = resample(image, (left, first, right, last), (width, last - first), filter_name)
        else:
            narrow, at = Image.new("RGB", (width, last - first)), 0
            for strip in colours.rgb_strips(first, last, background):
                rows = strip.height
                narrow.paste(resample(strip, (left, 0, right, rows), (width, rows), filter_name), (0, at))
                at += rows
        return resample(narrow, (0, top - first, width, bottom - first), (width, height), filter_name)

    def _resized_size(self, stored: Size) -> Size:
        return self._spec.size, self._spec.size


@contextlib.contextmanager
def _explained(file_format: Format) -> Iterator[None]:
    """Decoders fail with any type of exception, and their messages can quote the file."""
    try:
        yield
    except (ServiceError, HeavyImage):
        raise
    except (MemoryError, Image.DecompressionBombError) as error:
        limit = "the free memory" if isinstance(error, MemoryError) else "the max_pixels setting"
        raise ServiceError(
            Code.TOO_LARGE, f"the {file_format.name} image has too many pixels for {limit}"
        ) from None
    except Exception as error:
        if re.search("truncated|end of file", str(error), re.IGNORECASE):
            cause = "is truncated"
        elif re.search("unsupported|unknown (pixel|data)|cannot handle", str(error), re.IGNORECASE):
            cause = "is damaged, or uses an unsupported compression or pixel layout"
        else:
            cause = "is truncated or damaged"
        raise ServiceError(Code.INVALID, f"the {file_format.name} file {cause}") from None


def _scale_colour_key(image: PngImageFile) -> None:
    """Pillow brings samples to 8 bits, but leaves the transparent colour at the file's depth."""
    key = image.info.get("transparency")
    match image.tile[0].args, key:
        case "RGB;16B", tuple():
            image.info["transparency"] = tuple(sample >> 8 for sample in key)
        case "L;2", int() if key < 4:
            image.info["transparency"] = key * 85
        case "L;4", int() if key < 16:
            image.info["transparency"] = key * 17
