"""Decoding a JPEG cheaply. These functions take a file that has just been opened."""

import re

from PIL.JpegImagePlugin import JpegImageFile

from twinlens.wire.errors import Code, ServiceError

# Encoders write about ten. Each is a pass over the whole picture, and can take only a few bytes.
MAX_SCANS = 100

_START_OF_SCAN = re.compile(rb"\xff\xda\0(?:\x08\x01|\x0a\x02|\x0c\x03|\x0e\x04)")
_LOSSLESS_FRAME = re.compile(rb"\xff[\xc3\xcb]\0[\x0b\x11\x14]\x08")


def coefficient_bytes(image: JpegImageFile, data: bytes) -> int:
    """The memory that a JPEG in several scans holds between them, at whatever scale it is decoded."""
    # The length of the first scan's header tells whether it has every channel.
    has_every_channel = _START_OF_SCAN.match(data, _header_end(image) - 8 - 2 * image.layers)
    if has_every_channel and not image.info.get("progressive"):
        return 0
    if any(count > MAX_SCANS for count, _ in enumerate(_START_OF_SCAN.finditer(data), 1)):
        raise ServiceError(Code.TOO_LARGE, f"the JPEG file is over the limit of {MAX_SCANS} scans")
    blocks = [across * down for _, across, down, _ in image.layer]
    return 2 * image.width * image.height * sum(blocks) // max(blocks)


def draft(image: JpegImageFile, data: bytes, least_side: int) -> tuple[float, float] | None:
    """Asks for a decode at reduced scale, and gives the picture's exact size at that scale."""
    # libjpeg does not scale a lossless file, and would write whole rows into Pillow's short ones.
    if min(image.size) < 2 * least_side or _LOSSLESS_FRAME.search(data, 0, _header_end(image)):
        return None
    drafted = image.draft(None, (least_side, least_side))
    return drafted[1][2:] if drafted else None


def is_plain(image: JpegImageFile, data: bytes) -> bool:
    """Whether it is whole, in one scan, and in YCbCr by every sign. Decoders differ on the other kinds."""
    is_ycbcr = [layer[0] for layer in image.layer] == [1, 2, 3] and image.info.get("adobe_transform", 1) == 1
    is_whole = data.rfind(b"\xff\xd9", _header_end(image)) >= 0
    is_lossless = _LOSSLESS_FRAME.search(data, 0, _header_end(image))
    return is_ycbcr and is_whole and not is_lossless and not coefficient_bytes(image, data)


def _header_end(image: JpegImageFile) -> int:
    """Opening reads up to the end of the first scan's header."""
    return image.fp.tell() if image.fp else 0
