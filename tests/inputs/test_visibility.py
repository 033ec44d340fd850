"""Pictures that would look blank over white, or in their first frame."""

import struct

import numpy as np
import pytest
from PIL import Image, ImageDraw

from tests.inputs.pictures import SQUASH, difference, over_white, raw_png, saved, scene, squashed
from tests.inputs.test_images import FORMATS, assert_seen_as, best, loss
from twinlens.inputs.images import ImagePreprocessor
from twinlens.inputs.limits import HeavyImage
from twinlens.wire.errors import ServiceError

preprocessor = ImagePreprocessor(SQUASH)
TRIANGLE = np.tri(64, dtype=bool)
BLACK = np.zeros((64, 64, 3), np.uint8)
PHOTO = scene(64, 64)[..., [0, 0, 0]]


def shape(colour):
    return np.where(TRIANGLE[..., None], (*colour, 255), 0).astype(np.uint8)


def on_dark(level):
    return np.where(TRIANGLE, level, 64).astype(np.uint8)


def animation(frames, file_format="GIF"):
    first, *others = map(Image.fromarray, frames)
    return saved(first, file_format, save_all=True, append_images=others, **FORMATS.get(file_format, [{}])[0])


def blank_frames(count):
    """Each differs from the one before, or the encoder would merge them."""
    return [BLACK + number % 2 for number in range(count)]


@pytest.mark.parametrize("level", [255, 240])
@pytest.mark.parametrize("file_format", ["PNG", "TIFF", "WEBP", "AVIF", "HEIF"])
def test_a_white_shape_is_seen_on_dark(file_format, level):
    assert_seen_as(best(shape([level] * 3), file_format), on_dark(level), loss(file_format))


def test_a_white_shape_in_each_kind_of_transparency():
    white = shape([255] * 3)
    assert difference(preprocessor.from_array(white / 255), squashed(on_dark(255))) == 0
    assert_seen_as(saved(white, "GIF"), on_dark(255))
    assert_seen_as(saved(white[..., 2:], "PNG"), on_dark(255))
    rows = [row.tobytes() for row in (TRIANGLE * 65535).astype(">u2")]
    assert_seen_as(raw_png((64, 64), 16, 0, rows, [0]), on_dark(255))


def test_white_lettering_beside_a_coloured_mark_is_seen():
    logo = Image.new("RGBA", (64, 64))
    ImageDraw.Draw(logo).ellipse((2, 26, 12, 36), "red")
    for left in range(18, 60, 12):
        ImageDraw.Draw(logo).rectangle((left, 14, left + 5, 50), "white")
    expected = Image.alpha_composite(Image.new("RGBA", logo.size, "#404040"), logo)
    assert_seen_as(saved(logo, "PNG"), np.array(expected))


def test_what_shows_over_white_stays_there():
    outlined, window = Image.new("RGBA", (64, 64)), Image.new("RGBA", (64, 64))
    ImageDraw.Draw(outlined).ellipse((8, 8, 56, 56), "white", "black", 2)
    ImageDraw.Draw(window).rounded_rectangle((0, 0, 63, 63), 8, "white")
    ImageDraw.Draw(window).text((8, 8), "Save\nas", "black")
    cut_out = np.dstack([scene(64, 64), shape([0] * 3)[..., 3]])
    colours = (0, 0, 0), (255, 255, 0), (200, 200, 200)
    for pixels in [*map(shape, colours), np.array(outlined), np.array(window), cut_out, cut_out * 0]:
        assert_seen_as(saved(pixels, "PNG"), over_white(pixels[..., :3], pixels[..., 3]))


@pytest.mark.parametrize("start", [BLACK, BLACK + 255, BLACK + np.uint8([0, 0, 200])])
@pytest.mark.parametrize("file_format", ["GIF", "PNG", "WEBP", "AVIF", "HEIF", "TIFF"])
def test_a_blank_start_is_passed_over(file_format, start):
    assert_seen_as(
        animation([start, start ^ 1, PHOTO, on_dark(255)[..., None] + BLACK], file_format), PHOTO, 3
    )


@pytest.mark.parametrize("file_format", ["GIF", "PNG", "WEBP"])
def test_a_transparent_start_is_passed_over(file_format):
    assert_seen_as(animation([shape([0] * 3) * 0, shape([255] * 3)], file_format), on_dark(255))


def test_a_fade_is_followed_to_its_clearest_frame():
    frames = [(PHOTO * share).astype(np.uint8) for share in (0, 0.05, 0.2, 0.4, 0.6, 0.3, 0)]
    assert_seen_as(animation(frames), frames[4])


def test_a_dim_first_frame_is_kept_and_so_is_a_blank_animation():
    assert_seen_as(animation([PHOTO // 4, PHOTO]), PHOTO // 4)
    assert_seen_as(animation(blank_frames(3)), BLACK)


def test_only_so_many_frames_are_tried():
    assert_seen_as(animation([*blank_frames(250), PHOTO]), PHOTO)
    assert_seen_as(animation([BLACK, PHOTO // 2, *blank_frames(250), PHOTO]), PHOTO // 2)
    with pytest.raises(ServiceError, match="too many blank frames"):
        preprocessor.from_bytes(animation([*blank_frames(251), PHOTO]))


def test_later_frames_are_within_the_limits_too():
    pages = animation([BLACK, np.zeros((4000, 4000), bool)], "TIFF")
    with pytest.raises(HeavyImage):
        preprocessor.from_bytes(pages, light_only=True)
    with pytest.raises(ServiceError, match="4000x4000"):
        ImagePreprocessor(SQUASH, max_pixels=10_000).from_bytes(pages)

    start, _, end = animation([BLACK, PHOTO]).rpartition(b"," + struct.pack("<4H", 0, 0, 64, 64))
    with pytest.raises(ServiceError, match="damaged"):
        preprocessor.from_bytes(start + b"," + struct.pack("<4H", 2000, 2000, 64, 64) + end)
