"""Any of Pillow's modes, depths and colour profiles to opaque 8-bit sRGB."""

import functools
import io
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms

from twinlens.inputs.hdr import ToneMap, tone_map_of

_STRIP_PIXELS = 1 << 18
# Display P3 and Adobe RGB move no grey by more levels than this; linear and ProPhoto profiles do.
_NEAR_SRGB_TONES = 10
_SPACE_MODES = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}


class _Profile(NamedTuple):
    transform: ImageCms.ImageCmsTransform | ToneMap
    # Pixels blend as they do in sRGB, so it can be applied after resizing, to far fewer of them.
    can_wait: bool


class Colours:
    """Converts one picture in two steps: `rgb_strips` before resizing, and `finish` after it."""

    def __init__(self, image: Image.Image) -> None:
        self._image = image
        mode = "CMYK" if image.mode == "CMYK" else "L" if _is_grey(image) else "RGB"
        profile = _read_profile(image.info.get("icc_profile"), mode)
        if tone_map := tone_map_of(image):
            # A background is sRGB already, so it cannot go under the picture first.
            profile = _Profile(tone_map, can_wait=not image.has_transparency_data)
        self._early = profile.transform if profile and not profile.can_wait else None
        self._late = profile.transform if profile and profile.can_wait else None
        self.converts_first = self._early is not None
        # Whether it can be resized as it is.
        self.is_plain = image.mode == "RGB" and not (self.converts_first or image.has_transparency_data)
        # Whether the background showed in a strip so far. Many opaque pictures have an alpha channel.
        self.shows_background = False

    def rgb_strips(self, first: int, last: int, background: str) -> Iterator[Image.Image]:
        """Bands of the rows from `first` up to `last`, as RGB."""
        levels = _black_and_white(self._image) if self._image.mode[0] in "IF" else None
        for strip in _strips(self._image, first, last):
            yield self._to_rgb(_to_8_bits(strip, *levels) if levels else strip, background)

    def finish(self, resized: Image.Image) -> Image.Image:
        return self._late.apply(resized) if self._late else resized

    def _to_rgb(self, strip: Image.Image, background: str) -> Image.Image:
        alpha = None
        if strip.has_transparency_data:
            strip = strip.convert("RGBA")
            alpha = strip.getchannel("A")
        if self._early:
            strip = self._early.apply(strip.convert(self._early.input_mode))
        if alpha and alpha.getextrema() != (255, 255):
            self.shows_background = True
            opaque = Image.new("RGB", strip.size, background)
            opaque.paste(strip, mask=alpha)
            return opaque
        return strip if strip.mode == "RGB" else strip.convert("RGB")


def _is_grey(image: Image.Image) -> bool:
    return image.mode in ("1", "L", "LA", "F") or image.mode.startswith("I")


def _strips(image: Image.Image, first: int, last: int) -> Iterator[Image.Image]:
    """Working on a band at a time avoids whole copies of a large picture."""
    rows = max(1, _STRIP_PIXELS // image.width)
    for top in range(first, last, rows):
        box = (0, top, image.width, min(top + rows, last))
        yield image if box == (0, 0, *image.size) else image.crop(box)


def _black_and_white(image: Image.Image) -> tuple[float, float]:
    """The sample values that stand for black and white in a grey picture of more than 8 bits."""
    tiff_tags = getattr(image, "tag_v2", {})
    if image.mode.startswith("I;16"):
        low, high = 0.0, 2.0 ** tiff_tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1
    else:
        # Floats and 32-bit integers state no range. Take a usual one if the samples fit it, else theirs.
        low = high = 0.0
        for strip in _strips(image, 0, image.height):
            samples = np.asarray(strip)
            finite = samples[np.isfinite(samples)]
            low, high = min(low, float(finite.min(initial=0))), max(high, float(finite.max(initial=0)))
        high = next((usual for usual in (255, 65535) if usual / 8 < high <= usual), max(high, 1))
    white_is_zero = tiff_tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    return (high, low) if white_is_zero else (low, high)


def _to_8_bits(strip: Image.Image, black: float, white: float) -> Image.Image:
    samples = np.asarray(strip).astype(np.float64)
    scaled = np.nan_to_num((samples - black) * (255 / (white - black)))
    if "transparency" in strip.info:
        scaled = np.dstack([scaled, 255 * (samples != strip.info["transparency"])])
    return Image.fromarray(scaled.clip(0, 255).round().astype(np.uint8))


def _read_profile(icc: object, mode: str) -> _Profile | None:
    """As in a viewer, a profile that is damaged or made for another colour space is ignored."""
    if isinstance(icc, bytes) and _SPACE_MODES.get(icc[16:20]) == mode:
        # A library's photos share a few small profiles. Huge ones must not stay in memory.
        parse = _parse_profile if len(icc) < 4 << 20 else _parse_profile.__wrapped__
        return parse(icc, mode)
    return None


@functools.lru_cache(maxsize=8)
def _parse_profile(icc: bytes, mode: str) -> _Profile | None:
    try:
        transform = ImageCms.buildTransform(
            ImageCms.ImageCmsProfile(io.BytesIO(icc)),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,  # that cache is not safe between threads
        )
    except (OSError, ImageCms.PyCMSError):
        return None
    if mode != "RGB":
        return _Profile(transform, can_wait=False)
    cube = (np.indices((16, 16, 16), np.uint8) * 17).reshape(3, 1, -1).transpose(1, 2, 0)
    change = np.abs(np.asarray(transform.apply(Image.fromarray(cube)), np.int16) - cube)
    if change.max() <= 1:  # one of the many spellings of sRGB, which would only add rounding noise
        return None
    greys = np.ptp(cube, axis=2) == 0
    return _Profile(transform, can_wait=bool(change[greys].max() <= _NEAR_SRGB_TONES))
