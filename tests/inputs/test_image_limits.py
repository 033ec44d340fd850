import struct
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tests.inputs.pictures import SQUASH, grey_jpeg, raw_png, saved, scene
from twinlens.inputs.images import ImagePreprocessor, raise_pillow_limit
from twinlens.inputs.limits import HeavyImage
from twinlens.wire.errors import Code, ServiceError

# Preprocesses standard input, with only so many megabytes more address space than the imports took.
CAPPED = """
import resource, sys, psutil
from twinlens.wire.errors import ServiceError
from twinlens.inputs.images import ImagePreprocessor, raise_pillow_limit
from twinlens.inputs.spec import ImageSpec

raise_pillow_limit()
data = sys.stdin.buffer.read()
cap = psutil.Process().memory_info().vms + int(sys.argv[1]) * 10**6
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
try:
    pixels = ImagePreprocessor(ImageSpec(224, "crop", "bicubic", (0, 0, 0), (1, 1, 1))).from_bytes(data)
    print(pixels.min(), pixels.max())
except ServiceError as error:
    print(error.code, error)
"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")


@pytest.fixture(autouse=True)
def as_in_a_decoder_process(monkeypatch):
    # A limit that every picture here is over, and that is put back afterwards.
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    raise_pillow_limit()


def under_cap(data, megabytes):
    command = [sys.executable, "-c", CAPPED, str(megabytes)]
    return subprocess.run(command, input=data, capture_output=True, check=True, timeout=120).stdout.decode()


def assert_too_large(call, argument, cause):
    with pytest.raises(ServiceError, match=cause) as refusal:
        call(argument)
    assert refusal.value.code == Code.TOO_LARGE


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF"])
def test_max_pixels(file_format):
    data = saved(scene(100, 64), file_format)
    assert ImagePreprocessor(SQUASH, max_pixels=6400).from_bytes(data).any()
    assert_too_large(ImagePreprocessor(SQUASH, max_pixels=6399).from_bytes, data, "100x64.* 6,399 pixels")


def test_decoding_leaves_pillow_s_limit_as_the_program_set_it():
    Image.MAX_IMAGE_PIXELS = 123_456
    assert ImagePreprocessor(SQUASH).from_bytes(saved(scene(), "JPEG")).any()
    assert Image.MAX_IMAGE_PIXELS == 123_456


def test_max_pixels_can_be_raised_past_pillow_s_limit():
    data = grey_jpeg(8, 8).replace(struct.pack(">BHH", 8, 8, 8), struct.pack(">BHH", 8, 30_000, 30_000))
    assert_too_large(ImagePreprocessor(SQUASH).from_bytes, data, "max_pixels")
    raise_pillow_limit(900_000_000)
    with pytest.raises(HeavyImage):
        ImagePreprocessor(SQUASH, 900_000_000).from_bytes(data, light_only=True)


def test_a_heavy_picture_is_known_from_its_header():
    images = ImagePreprocessor(SQUASH)
    with pytest.raises(HeavyImage):
        images.from_bytes(raw_png((8000, 8000), 8, 2, []), light_only=True)
    assert (images.from_bytes(grey_jpeg(8000, 6000), light_only=True) == 128).all()
    with pytest.raises(ServiceError, match="max_pixels"):
        images.from_bytes(raw_png((16_000, 16_000), 8, 2, []), light_only=True)


def test_max_pixels_of_an_array():
    huge = np.broadcast_to(np.float32(0), (50_000, 50_000, 3))
    assert_too_large(ImagePreprocessor(SQUASH).from_array, huge, "max_pixels")


def test_longest_side():
    assert_too_large(ImagePreprocessor(SQUASH).from_bytes, raw_png((1, 10**8), 8, 0, []), "a side")


def test_jpeg_scans():
    data = saved(scene(), "JPEG", progressive=True)[:-2]
    repeated = data + data[data.rindex(b"\xff\xda") :] * 1000 + b"\xff\xd9"
    assert_too_large(ImagePreprocessor(SQUASH).from_bytes, repeated, "scans")


def test_a_format_that_needs_much_memory_a_pixel_is_refused_sooner():
    data = bytearray(saved(scene(), "WEBP", lossless=True))
    data[21:25] = struct.pack("<I", 11_999 | 11_999 << 14)
    assert_too_large(ImagePreprocessor(SQUASH).from_bytes, bytes(data), "WebP.*would take 2,304 MB")


@pytest.mark.parametrize("progressive", [True, False])
def test_a_jpeg_in_several_scans_is_charged_for_its_coefficients(progressive):
    data = grey_jpeg(8, 8).replace(struct.pack(">BHH", 8, 8, 8), struct.pack(">BHH", 8, 12_500, 20_000))
    if progressive:
        data = data.replace(b"\xff\xc0", b"\xff\xc2")
    else:
        data = data.replace(b"\xff\xda\0\x0c\3R\0G\0B\0", b"\xff\xda\0\x08\1R\0")
    assert_too_large(ImagePreprocessor(SQUASH).from_bytes, data, "would take 1,516 MB")


@linux_only
def test_a_200_megapixel_jpeg_takes_little_memory():
    assert under_cap(grey_jpeg(40_000, 5_000), 100) == "128 128\n"


@linux_only
def test_a_thin_strip_takes_little_memory():
    assert under_cap(raw_png((1, 20_000), 8, 2, [b"\7\7\7"] * 20_000), 30) == "7 7\n"


@linux_only
def test_a_large_transparent_picture_is_not_copied():
    assert under_cap(raw_png((6000, 6000), 8, 6, [bytes(24_000)] * 6000), 144 + 60) == "255 255\n"


@linux_only
def test_a_bomb_is_refused_from_its_header():
    bomb = raw_png((30_000, 30_000), 1, 0, [bytes(3750)] * 30_000)
    assert under_cap(bomb, 20).startswith("too_large the image is 30000x30000")


@linux_only
def test_running_out_of_memory_costs_one_picture():
    assert under_cap(raw_png((9000, 9000), 8, 2, [bytes(27_000)]), 50).startswith("too_large")
