"""The file formats that are read: how each is recognised, opened, and what decoding it costs."""

import io
import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from PIL import (
    AvifImagePlugin,
    BmpImagePlugin,
    GifImagePlugin,
    JpegImagePlugin,
    PngImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)
from PIL.ImageFile import ImageFile
from pillow_heif import HeifImageFile, open_heif

from twinlens.inputs.hdr import NCLX, PRIMARIES, TRANSFER
from twinlens.wire.errors import Code, ServiceError


class Format(NamedTuple):
    name: str
    signature: bytes  # a pattern for the start of the file
    # Reads the header only. Image.open would try every reader that the process has registered.
    open: Callable[[io.BytesIO], ImageFile]
    bytes_per_pixel: int  # the measured peak while decoding a usual file


def _open_png(file: io.BytesIO) -> ImageFile:
    data = file.getvalue()
    try:
        image = PngImagePlugin.PngImageFile(file)
    except (SyntaxError, ValueError):
        # Pillow gives up at damaged EXIF or at a very long note, which a viewer skips.
        image = PngImagePlugin.PngImageFile(io.BytesIO(_without_bad_metadata(data)))
    # Pillow skips this chunk.
    if codes := data[: data.find(b"IDAT")].partition(b"\0\0\0\4cICP")[2][:2]:
        image.info[NCLX] = {PRIMARIES: codes[0], TRANSFER: codes[-1]}
    return image


def _without_bad_metadata(png: bytes) -> bytes:
    kept, start = bytearray(png[:8]), 8
    while (kind := png[start + 4 : start + 8]) not in (b"IDAT", b""):
        end = start + 12 + int.from_bytes(png[start : start + 4])
        is_intact = zlib.crc32(png[start + 4 : end - 4]) == int.from_bytes(png[end - 4 : end])
        if kind not in (b"tEXt", b"zTXt", b"iTXt") and (kind != b"eXIf" or is_intact):
            kept += png[start:end]
        start = end
    return bytes(kept) + png[start:]


def _open_avif(file: io.BytesIO) -> ImageFile:
    data = file.getvalue()
    try:
        image = AvifImagePlugin.AvifImageFile(file)
    except (SyntaxError, ValueError, RuntimeError):
        # Damaged EXIF stops the decoder, so rename that item. The orientation is stored elsewhere.
        data = data.replace(b"\0Exif", b"\0skip", 1)
        image = AvifImagePlugin.AvifImageFile(io.BytesIO(data))
    # Pillow does not give these codes. libheif reads the same container, and tells them from a gain map's.
    with suppress(Exception):
        image.info[NCLX] = open_heif(data).info[NCLX]
    return image


class _Gif(GifImagePlugin.GifImageFile):
    def __setattr__(self, name: str, value: object) -> None:
        # Pillow enlarges the canvas for a later frame while it seeks, before the size could be checked.
        if name == "_size" and getattr(self, "_im", None) is not None and value != self.size:
            raise ValueError("a frame lies outside the canvas")
        super().__setattr__(name, value)


# The first brand and the version, then the other brands, are four bytes each.
_BRAND = rb"....ftyp(?:....){0,10}"

_FORMATS = (
    Format("JPEG", rb"\xff\xd8\xff", JpegImagePlugin.JpegImageFile, 4),
    Format("PNG", rb"\x89PNG\r\n\x1a\n", _open_png, 4),
    Format("WebP", rb"RIFF....WEBP", WebPImagePlugin.WebPImageFile, 16),
    Format("AVIF", _BRAND + rb"avi[fs]", _open_avif, 12),
    Format("HEIC", _BRAND + rb"(?:hei[cxms]|hev[cxms]|mif1|msf1)", HeifImageFile, 7),
    Format("TIFF", rb"II[*+]\0|MM\0[*+]", TiffImagePlugin.TiffImageFile, 8),
    Format("BMP", rb"BM.{13}\0\0\0", BmpImagePlugin.BmpImageFile, 4),
    Format("GIF", rb"GIF8[79]a", _Gif, 4),
)

_UNSUPPORTED = {
    "PDF": rb"%PDF",
    "PostScript": rb"%!PS|\xc5\xd0\xd3\xc6",
    "HTML": rb"(?i)\s*<(?:!doctype )?html",
    "SVG": rb".{0,5}<.*<svg|\s*<svg",
    "JPEG XL": rb"\xff\x0a|....JXL ",
    "JPEG 2000": rb"\xff\x4f\xff\x51|....jP  ",
    "Photoshop": rb"8BPS",
    "ICO": rb"\0\0\x01\0[^\0]\0",
    "Netpbm": rb"P[1-7]\s",
    "OpenEXR": rb"v/1\x01",
    "camera raw": rb"....ftypcrx |FUJIFILMCCD|IIR[OS]|IIU\0",
    "video": rb"....ftyp|RIFF....AVI |\x1aE\xdf\xa3",
}


def identify(data: bytes) -> Format:
    if not data:
        raise ServiceError(Code.INVALID, "the image is empty (0 bytes)")
    start = data[:512]
    for candidate in _FORMATS:
        if re.match(candidate.signature, start, re.DOTALL):
            return candidate
    cause = "not an image"
    for name, signature in _UNSUPPORTED.items():
        if re.match(signature, start, re.DOTALL):
            cause = f"unsupported format ({name})"
            break
    raise ServiceError(Code.INVALID, f"{cause}: send one of {', '.join(known.name for known in _FORMATS)}")
