"""Pictures are encoded here as BT.2100 says, and must come back as they were."""

import struct

import numpy as np
import pytest
from PIL import PngImagePlugin

from tests.inputs.pictures import SQUASH, _linear, difference, over_white, saved, scene, squashed
from twinlens.inputs.images import ImagePreprocessor

PQ, HLG, SRGB = 16, 18, 13
# Linear sRGB to each set of primaries.
FROM_SRGB = {
    1: np.eye(3),
    9: np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]),
    12: np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]]),
}
# Below the highlights, which are compressed.
PHOTO = (40 + scene() * 0.6).astype(np.uint8)
seen = ImagePreprocessor(SQUASH).from_bytes


def in_hdr(light, transfer, primaries=9):
    nits = 203 * light @ FROM_SRGB[primaries].T
    if transfer == PQ:
        power = (nits / 10_000) ** (2610 / 16384)
        signal = ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    else:
        light = nits / 1000 * (nits / 1000 @ [[0.2627], [0.678], [0.0593]]) ** (-0.2 / 1.2)
        upper = 0.17883277 * np.log((12 * light - 0.28466892).clip(1e-9)) + 0.55991073
        signal = np.where(light <= 1 / 12, np.sqrt(3 * light), upper)
    return (255 * signal).round().astype(np.uint8)


def marked(pixels, file_format, transfer, primaries=9):
    if file_format == "PNG":
        chunks = PngImagePlugin.PngInfo()
        chunks.add(b"cICP", bytes([primaries, transfer, 0, 1]))
        return saved(pixels, "PNG", pnginfo=chunks)
    if file_format == "HEIF":
        codes = {"color_primaries": primaries, "transfer_characteristics": transfer}
        return saved(pixels, "HEIF", quality=-1, chroma=444, matrix_coefficients=0, **codes)
    start, _, rest = saved(pixels, "AVIF", quality=100, subsampling="4:4:4", speed=10).partition(b"nclx")
    return start + b"nclx" + struct.pack(">HH", primaries, transfer) + rest[4:]


@pytest.mark.parametrize("file_format", ["PNG", "HEIF", "AVIF"])
@pytest.mark.parametrize(("transfer", "primaries"), [(PQ, 9), (PQ, 12), (PQ, 1), (HLG, 9)])
def test_an_hdr_photo_is_seen_as_its_srgb_original(file_format, transfer, primaries):
    pixels = in_hdr(_linear(PHOTO), transfer, primaries)
    errors = np.abs(seen(marked(pixels, file_format, transfer, primaries)).astype(int) - squashed(PHOTO))
    # Eight bits of YCbCr are coarse for these curves.
    assert errors.mean() < (4 if file_format == "AVIF" else 2)
    # With any other curve, the pixels are left as they are.
    assert difference(seen(marked(pixels, file_format, SRGB, primaries)), squashed(pixels)) <= 3


def test_highlights_stay_apart():
    greys = [in_hdr(np.full((8, 8, 3), light), PQ) for light in (0, 1, 2, 4, 49)]
    black, *levels = [seen(marked(grey, "PNG", PQ)).max() for grey in greys]
    assert black == 0 and 225 < levels[0] < levels[1] < levels[2] < levels[3]


def test_the_background_is_not_tone_mapped():
    alpha = np.full(PHOTO.shape[:2], 128, np.uint8)
    pixels = seen(marked(np.dstack([in_hdr(_linear(PHOTO), PQ), alpha]), "PNG", PQ))
    assert difference(pixels, squashed(over_white(PHOTO, alpha))) <= 4
