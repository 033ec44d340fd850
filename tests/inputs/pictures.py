"""Test pictures and colour profiles, made without the code under test."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
from PIL import Image

from twinlens.inputs.images import ImagePreprocessor
from twinlens.inputs.spec import ImageSpec

SIZE = 32
SQUASH = ImageSpec(SIZE, "squash", "bilinear", (0.5,) * 3, (0.5,) * 3)
CROP = ImageSpec(SIZE, "crop", "bicubic", (0.5,) * 3, (0.5,) * 3)

# What to do to upright pixels to store them under each EXIF orientation.
STORED = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def scene(width=101, height=68, seed=0):
    """Smooth colours with no symmetry, so that lossy formats keep them and any turn shows."""
    coarse = np.random.default_rng(seed).integers(20, 236, (4, 5, 3), np.uint8)
    return np.array(Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR))


def noise(width, height, channels=3):
    return np.random.default_rng(1).integers(0, 256, (height, width, channels), np.uint8)


def squashed(pixels):
    """What clean pixels become. Other tests compare that step with transformers."""
    return ImagePreprocessor(SQUASH).from_array(np.array(Image.fromarray(pixels).convert("RGB")))


def over_white(colours, alpha):
    share = alpha[..., None] / 255
    return (colours * share + 255 * (1 - share)).round().astype(np.uint8)


def difference(first, second):
    assert first.shape == second.shape
    return np.abs(first.astype(int) - second).max()


def saved(picture, file_format, **options):
    if file_format == "HEIF":
        pillow_heif.register_heif_opener()
    image = picture if isinstance(picture, Image.Image) else Image.fromarray(picture)
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def raw_png(size, depth, colour_type, rows, key=None):
    """A PNG of a kind that Pillow cannot write, or whose header lies. `rows` is one bytes a row."""
    compressor = zlib.compressobj(1)
    pixels = b"".join(compressor.compress(b"\0" + row) for row in rows) + compressor.flush()
    chunks = [b"IHDR" + struct.pack(">IIBB3x", *size, depth, colour_type), b"IDAT" + pixels, b"IEND"]
    if key is not None:
        chunks.insert(1, b"tRNS" + struct.pack(f">{len(key)}H", *key))
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def _segment(marker, body):
    return bytes([0xFF, marker]) + struct.pack(">H", len(body) + 2) + body


def grey_jpeg(width, height, lossless=False):
    """A mid-grey colour JPEG of any size, without holding its pixels: every Huffman code is one 0 bit."""
    one_code = bytes([1] + [0] * 15 + [0])
    bits = 3 * width * height if lossless else 6 * -(-width // 8) * -(-height // 8)
    channels = b"".join(bytes([channel, 0x11, 0]) for channel in b"RGB")
    return b"".join(
        [
            b"\xff\xd8",
            _segment(0xDB, b"\0" + b"\1" * 64),
            _segment(0xC3 if lossless else 0xC0, struct.pack(">BHHB", 8, height, width, 3) + channels),
            _segment(0xC4, b"\x00" + one_code + b"\x10" + one_code),
            _segment(0xDA, b"\3R\0G\0B\0" + (b"\1\0\0" if lossless else b"\0\x3f\0")),
            bytes(-(-bits // 8)),
            b"\xff\xd9",
        ]
    )


# Each column is a primary in XYZ, adapted to D50.
_SRGB = np.array([[0.43607, 0.38515, 0.14307], [0.22249, 0.71687, 0.06061], [0.01392, 0.09708, 0.71410]])
_ADOBE = np.array([[0.60974, 0.20528, 0.14919], [0.31111, 0.62567, 0.06322], [0.01947, 0.06087, 0.74457]])
_D50 = (0.9642, 1.0, 0.8249)


def _fixed(values):
    return b"".join(struct.pack(">i", round(value * 65536)) for value in values)


def _gamma(value):
    return b"curv" + struct.pack(">4xIH2x", 1, round(value * 256))


def _profile(device, space, connection, tags):
    tags = {b"wtpt": b"XYZ \0\0\0\0" + _fixed(_D50), **tags}
    table, body, start = b"", b"", 132 + 12 * len(tags)
    for name, tag in tags.items():
        table += name + struct.pack(">II", start + len(body), len(tag))
        body += tag
    header = struct.pack(
        ">I4xI4s4s4s12x4s28x", start + len(body), 0x2100000, device, space, connection, b"acsp"
    )
    return (header + _fixed(_D50)).ljust(128, b"\0") + struct.pack(">I", len(tags)) + table + body


def _linear(srgb):
    value = srgb / 255
    return np.where(value <= 0.04045, value / 12.92, ((value + 0.055) / 1.055) ** 2.4)


def _levels(linear, gamma):
    return (linear.clip(0, 1) ** (1 / gamma) * 255).round().astype(np.uint8)


def in_adobe_rgb(srgb, gamma=2.2):
    """The same colours as Adobe RGB samples, with the profile that says so."""
    tags = {}
    for name, primary in zip((b"r", b"g", b"b"), _ADOBE.T, strict=True):
        tags |= {name + b"XYZ": b"XYZ \0\0\0\0" + _fixed(primary), name + b"TRC": _gamma(gamma)}
    samples = _levels(_linear(srgb) @ (np.linalg.inv(_ADOBE) @ _SRGB).T, gamma)
    return samples, _profile(b"mntr", b"RGB ", b"XYZ ", tags)


def in_grey_gamma(srgb_grey, gamma=1.5):
    return _levels(_linear(srgb_grey), gamma), _profile(b"mntr", b"GRAY", b"XYZ ", {b"kTRC": _gamma(gamma)})


def black_ink_profile():
    """For a press where only the black ink prints: L* falls evenly from 100 to 0 with it."""
    ramp = bytes(range(256))
    grid = bytes([255, 128, 128, 0, 128, 128]) * 8
    table = b"mft1\0\0\0\0\4\3\2\0" + _fixed(np.eye(3).flat) + ramp * 4 + grid + ramp * 3
    return _profile(b"prtr", b"CMYK", b"Lab ", {b"A2B0": table})
