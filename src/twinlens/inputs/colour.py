"""Any of Pillow's modes, depths and colour profiles to opaque 8-bit sRGB."""

import functools
import io
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, ImageCms

_STRIP_PIXELS = 1 << 20
_SPACE_MODES = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}


class Colours:
    """Converts one picture in two steps: `flat_strips` before resizing, and `to_srgb` after it.

    Applying a profile to the model's few pixels is many times cheaper than to a photo's.
    """

    def __init__(self, image: Image.Image) -> None:
        self._image = image
        mode = "CMYK" if image.mode == "CMYK" else "L" if _is_grey(image) else "RGB"
        self._transform = _profile_transform(image.info.get("icc_profile"), mode)
        self.flat_mode = "RGB" if mode == "CMYK" and self._transform is None else mode
        self.is_flat = image.mode == self.flat_mode and not image.has_transparency_data

    def flat_strips(self) -> Iterator[tuple[int, Image.Image]]:
        """Bands of the picture in `flat_mode`, over white, each with its top row."""
        if self.is_flat:
            yield 0, self._image
            return
        levels = _black_and_white(self._image) if self._image.mode[0] in "IF" else None
        for top, strip in _strips(self._image):
            yield top, self._flatten(_to_8_bits(strip, *levels) if levels else strip)

    def to_srgb(self, image: Image.Image) -> Image.Image:
        return image.convert("RGB") if self._transform is None else self._transform.apply(image)

    def _flatten(self, strip: Image.Image) -> Image.Image:
        if strip.has_transparency_data:
            strip = strip.convert("LA") if strip.mode == "La" else strip
            layer, strip = strip.convert("RGBA"), Image.new("RGB", strip.size, "white")
            strip.paste(layer, mask=layer)
        return strip.convert(self.flat_mode)


def _is_grey(image: Image.Image) -> bool:
    return image.mode in ("1", "L", "LA", "La", "F") or image.mode.startswith("I")


def _strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """Working on a band at a time avoids whole copies of a large picture."""
    rows = max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        yield top, image.crop((0, top, image.width, min(top + rows, image.height)))


def _black_and_white(image: Image.Image) -> tuple[float, float]:
    """The sample values that stand for black and white in a grey picture of more than 8 bits."""
    tiff_tags = getattr(image, "tag_v2", {})
    if image.mode.startswith("I;16"):
        low, high = 0.0, 2.0 ** tiff_tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1
    else:
        # Floats and 32-bit integers state no range. Take a usual one if the samples fit it, else theirs.
        low = high = 0.0
        for _, strip in _strips(image):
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
        scaled[samples == strip.info["transparency"]] = 255
    return Image.fromarray(scaled.clip(0, 255).round().astype(np.uint8))


def _profile_transform(profile: object, mode: str) -> ImageCms.ImageCmsTransform | None:
    """As in a viewer, a profile that is damaged or made for another colour space is ignored."""
    if isinstance(profile, bytes) and _SPACE_MODES.get(profile[16:20]) == mode:
        # A library's photos share a few small profiles. Huge ones must not stay in memory.
        build = _build_transform if len(profile) < 4 << 20 else _build_transform.__wrapped__
        return build(profile, mode)
    return None


@functools.lru_cache(maxsize=8)
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        transform = ImageCms.buildTransform(
            ImageCms.ImageCmsProfile(io.BytesIO(profile)),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,  # that cache is not safe between threads
        )
    except (OSError, ImageCms.PyCMSError):
        return None
    return None if mode == "RGB" and _changes_nothing(transform) else transform


def _changes_nothing(transform: ImageCms.ImageCmsTransform) -> bool:
    """Whether the profile is one of the many spellings of sRGB, which would only add rounding noise."""
    cube = (np.indices((16, 16, 16), np.uint8) * 17).reshape(3, 1, -1).transpose(1, 2, 0)
    converted = np.asarray(transform.apply(Image.fromarray(cube)), np.int16)
    return bool(np.abs(converted - cube).max() <= 1)
