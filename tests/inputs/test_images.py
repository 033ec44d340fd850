import dataclasses
import io
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, PngImagePlugin

from tests.inputs import pictures
from tests.inputs.pictures import CROP, SIZE, SQUASH, difference, noise, over_white, saved, scene, squashed
from twinlens.inputs import resample
from twinlens.inputs.images import ImagePreprocessor
from twinlens.wire.errors import Code, ServiceError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")

SHARED = Path(__file__).parents[3] / "shared"
# Each format's best options, and how many levels it may still lose.
FORMATS = {
    "PNG": ({}, 0),
    "TIFF": ({}, 0),
    "BMP": ({}, 0),
    "WEBP": ({"lossless": True}, 0),
    "JPEG": ({"quality": 98, "subsampling": 0}, 3),
    "AVIF": ({"quality": 100, "subsampling": "4:4:4", "speed": 10}, 3),
    "HEIF": ({"quality": -1, "chroma": 444}, 3),
}
WITH_METADATA = [name for name in FORMATS if name != "BMP"]

preprocessor = ImagePreprocessor(SQUASH)


def best(picture, file_format, **options):
    return saved(picture, file_format, **FORMATS[file_format][0], **options)


def loss(file_format):
    return FORMATS[file_format][1]


def assert_seen_as(data, pixels, within=0):
    assert difference(preprocessor.from_bytes(data), squashed(pixels)) <= within


def through_transformers(spec, image):
    from transformers import CLIPImageProcessorPil, SiglipImageProcessorPil

    options = {"resample": Image.Resampling[spec.filter.upper()], "do_rescale": False, "do_normalize": False}
    square = {"height": spec.size, "width": spec.size}
    if spec.resize == "squash":
        processor = SiglipImageProcessorPil(size=square, **options)
    else:
        short = {"shortest_edge": spec.short_side or spec.size}
        processor = CLIPImageProcessorPil(size=short, crop_size=square, **options)
    return np.asarray(processor(image, return_tensors="np").pixel_values[0]).transpose(1, 2, 0)


@pytest.mark.parametrize("size", [(101, 68), (67, 130), (32, 32), (20, 13), (640, 37)])
@pytest.mark.parametrize("vectorised", {False, resample.VECTORISED})
@pytest.mark.parametrize(
    "spec",
    [
        SQUASH,
        dataclasses.replace(SQUASH, filter="bicubic"),
        CROP,
        dataclasses.replace(CROP, short_side=37, filter="lanczos"),
    ],
)
def test_pixels_are_those_of_transformers(spec, vectorised, size, monkeypatch):
    monkeypatch.setattr(resample, "VECTORISED", vectorised)
    pixels = noise(*size)
    result = ImagePreprocessor(spec).from_bytes(saved(pixels, "PNG"))
    assert result.dtype == np.uint8
    assert result.flags.c_contiguous
    assert difference(result, through_transformers(spec, Image.fromarray(pixels))) <= 1


@pytest.mark.skipif(not resample.VECTORISED, reason="needs an x86 processor")
@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    size=st.tuples(st.integers(1, 900), st.integers(1, 900)),
    resize=st.sampled_from(["squash", "crop"]),
    filter_name=st.sampled_from(["bilinear", "bicubic", "lanczos"]),
    orientation=st.integers(1, 8),
)
def test_vector_code_is_within_rounding_of_pillow(size, resize, filter_name, orientation):
    images = ImagePreprocessor(dataclasses.replace(CROP, resize=resize, filter=filter_name))
    data = saved(noise(*size), "JPEG", exif=pictures.exif(orientation))
    with mock.patch.object(resample, "VECTORISED", False):
        expected = images.from_bytes(data)
    assert difference(images.from_bytes(data), expected) <= 2


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs sample photos beside the checkout")
@pytest.mark.parametrize("spec", [SQUASH, CROP])
def test_real_photos_match_transformers(spec):
    spec = dataclasses.replace(spec, size=224)
    images = [Image.open(io.BytesIO(path.read_bytes())) for path in sorted(SHARED.glob("photos/*.jpg"))[::8]]
    plain = [image for image in images if "icc_profile" not in image.info and min(image.size) < 1000]
    assert len(plain) > 15
    for image in plain:
        result = ImagePreprocessor(spec).from_bytes(image.fp.getvalue())
        assert difference(result, through_transformers(spec, image)) <= 2


@pytest.mark.parametrize(("rounding", "offset"), [("floor", 1), ("even", 2)])
def test_an_odd_margin_is_rounded_as_the_spec_says(rounding, offset):
    pixels = noise(SIZE + 3, SIZE)
    result = ImagePreprocessor(dataclasses.replace(CROP, crop_rounding=rounding)).from_array(pixels)
    assert difference(result, pixels[:, offset : offset + SIZE]) == 0


@pytest.mark.parametrize("file_format", FORMATS)
def test_each_format(file_format):
    assert_seen_as(best(scene(), file_format), scene(), loss(file_format))


@pytest.mark.parametrize("compression", ["tiff_lzw", "tiff_adobe_deflate", "packbits"])
def test_compressed_tiff(compression):
    assert_seen_as(saved(scene(), "TIFF", compression=compression), scene())


def test_progressive_jpeg():
    assert_seen_as(best(scene(), "JPEG", progressive=True), scene(), 3)


@pytest.mark.parametrize("file_format", ["JPEG", "TIFF"])
def test_cmyk(file_format):
    inks = np.dstack([255 - scene(), np.zeros((68, 101), np.uint8)])
    image = Image.frombytes("CMYK", (101, 68), inks.tobytes())
    assert_seen_as(best(image, file_format), scene(), loss(file_format))


def test_black_and_white_scan():
    ink = noise(101, 68)[..., 0] > 128
    assert_seen_as(saved(ink, "TIFF", compression="group4"), ink.astype(np.uint8) * 255)


def test_lab():
    to_lab = ImageCms.buildTransform(*map(ImageCms.createProfile, ("sRGB", "LAB")), "RGB", "LAB")
    assert_seen_as(saved(to_lab.apply(Image.fromarray(scene())), "TIFF"), scene(), 6)


@pytest.mark.parametrize("spec", [SQUASH, CROP])
@pytest.mark.parametrize("size", [(1003, 517), (2201, 1099)])
def test_a_large_jpeg_keeps_its_geometry_when_decoded_at_reduced_scale(spec, size):
    data = best(scene(*size), "JPEG")
    full = through_transformers(spec, Image.open(io.BytesIO(data)))
    assert difference(ImagePreprocessor(spec).from_bytes(data), full) <= 1


def test_lossless_jpeg_which_cannot_be_decoded_at_reduced_scale():
    assert (preprocessor.from_bytes(pictures.grey_jpeg(1100, 1100, lossless=True)) == 128).all()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("file_format", WITH_METADATA)
def test_orientation_is_applied_once(file_format, orientation):
    data = best(pictures.STORED[orientation](scene()), file_format, exif=pictures.exif(orientation))
    assert_seen_as(data, scene(), loss(file_format) + 1)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("size", [(35, 32), (32, 35), (101, 68)])
def test_the_crop_is_taken_from_the_upright_picture(orientation, size):
    pixels = noise(*size)
    data = saved(pictures.STORED[orientation](pixels), "PNG", exif=pictures.exif(orientation))
    expected = through_transformers(CROP, Image.fromarray(pixels))
    assert difference(ImagePreprocessor(CROP).from_bytes(data), expected) <= 2


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF"])
@pytest.mark.parametrize(
    "damage", [b"no EXIF at all", b"MM\0*\xff\xff\xff\xff", b"MM\0*\0\0\0\x08\xff\xff\x01\x12\0\3\xff\xff"]
)
def test_damaged_exif_is_ignored(file_format, damage):
    tags = Image.Exif()
    tags[0x010F] = "a camera"
    intact = tags.tobytes().removeprefix(b"Exif\0\0")
    data = best(scene(), file_format, exif=tags.tobytes()).replace(intact, damage.ljust(len(intact)))
    assert damage in data
    assert_seen_as(data, scene(), loss(file_format))


def test_damaged_exif_in_an_intact_png_chunk_is_ignored():
    assert_seen_as(saved(scene(), "PNG", exif=b"no EXIF at all"), scene())


def test_a_png_with_a_very_long_note():
    notes = PngImagePlugin.PngInfo()
    notes.add_text("history", "edit " * 500_000, zip=True)
    assert_seen_as(saved(np.rot90(scene(), 2), "PNG", pnginfo=notes, exif=pictures.exif(3)), scene())


@pytest.mark.parametrize("orientation", [0, 9])
def test_an_unknown_orientation_is_ignored(orientation):
    assert_seen_as(saved(scene(), "PNG", exif=pictures.exif(orientation)), scene())


@pytest.mark.parametrize("file_format", ["PNG", "TIFF", "WEBP", "AVIF", "HEIF"])
def test_alpha_is_over_white(file_format):
    alpha = scene(seed=2)[..., 0]
    alpha[:20] = 0
    data = best(np.dstack([scene(), alpha]), file_format)
    assert_seen_as(data, over_white(scene(), alpha), loss(file_format) + 1)


@pytest.mark.parametrize("spec", [SQUASH, CROP])
def test_a_picture_of_several_strips_has_no_seams(spec):
    pixels = noise(1100, 2100, 4)
    flat = Image.fromarray(over_white(pixels[..., :3], pixels[..., 3]))
    assert difference(ImagePreprocessor(spec).from_array(pixels), through_transformers(spec, flat)) <= 1


def test_grey_with_alpha():
    pixels = scene()[..., :2]
    assert_seen_as(saved(pixels, "PNG"), over_white(pixels[..., [0, 0, 0]], pixels[..., 1]), 1)


@pytest.mark.parametrize(
    ("file_format", "transparency", "alphas"),
    [
        ("PNG", bytes([0, 255, 100, 255]), [0, 255, 100, 255]),
        ("PNG", 2, [255, 255, 0, 255]),
        ("GIF", 2, [255, 255, 0, 255]),
    ],
)
def test_transparent_palette(file_format, transparency, alphas):
    indices, palette = scene()[..., 0] // 64, noise(4, 1)[0]
    image = Image.fromarray(indices)
    image.putpalette(palette.tobytes())
    data = saved(image, file_format, transparency=transparency)
    assert_seen_as(data, over_white(palette[indices], np.array(alphas)[indices]), 1)


@pytest.mark.parametrize(("depth", "colour_type"), [(1, 0), (2, 0), (4, 0), (8, 0), (16, 0), (8, 2), (16, 2)])
def test_colour_key(depth, colour_type):
    channels, key = colour_type + 1, {1: 0, 2: 1, 4: 5, 8: 80, 16: 0x5012}[depth]
    other = 1 if depth == 1 else 0
    samples = ([key] * channels * SIZE, [other] * channels * SIZE)
    rows = [
        int("".join(f"{sample:0{depth}b}" for sample in row), 2).to_bytes(len(row) * depth // 8)
        for row in samples * (SIZE // 2)
    ]
    result = preprocessor.from_bytes(
        pictures.raw_png((SIZE, SIZE), depth, colour_type, rows, [key] * channels)
    )
    # White stripes are seen on a dark background.
    assert (result[0::2] == (64 if other else 255)).all()
    assert (result[1::2] == 255 * other).all()


@pytest.mark.parametrize(
    ("file_format", "dtype", "white"),
    [
        ("PNG", "<u2", 65535),
        ("TIFF", "<u2", 65535),
        ("TIFF", ">u2", 65535),
        ("TIFF", "<i4", 255),
        ("TIFF", "<i4", 65535),
        ("TIFF", "<f4", 1),
        ("TIFF", "<f4", 255),
        ("TIFF", "<f4", 65535),
    ],
)
def test_deep_grey_is_scaled(file_format, dtype, white):
    grey = scene()[..., 0]
    assert_seen_as(saved((grey * (white / 255)).astype(dtype), file_format), grey)


@pytest.mark.parametrize(("black", "white"), [(0, 3.5), (-1, 1), (0, 1e6)])
def test_floats_in_no_usual_range_are_stretched(black, white):
    grey = scene()[..., 0]
    grey[0, :4] = 0, 255, 0, 255
    samples = (black + grey / 255 * (white - black)).astype(np.float32)
    samples[0, 2:4] = np.nan, np.inf
    assert_seen_as(saved(samples, "TIFF"), grey)


def test_16_bit_colour_png():
    rows = [row.tobytes() for row in (scene().astype(int) * 256 + 99).astype(">u2")]
    assert_seen_as(pictures.raw_png((101, 68), 16, 2, rows), scene())


def test_16_bit_tiff_where_zero_is_white():
    grey = scene()[..., 0]
    black_is_zero, white_is_zero = (struct.pack("<HHII", 262, 3, 1, value) for value in (1, 0))
    data = saved((255 - grey).astype(np.uint16) * 257, "TIFF").replace(black_is_zero, white_is_zero)
    assert_seen_as(data, grey)


def test_10_bit_heic():
    import pillow_heif

    file = io.BytesIO()
    deep = pillow_heif.from_bytes("RGB;16", (101, 68), (scene().astype(np.uint16) * 257).tobytes())
    deep.save(file, quality=-1, chroma=444)
    assert pillow_heif.open_heif(file).info["bit_depth"] == 10
    assert_seen_as(file.getvalue(), scene(), 3)


@pytest.mark.parametrize("file_format", WITH_METADATA)
def test_colour_profile(file_format):
    samples, profile = pictures.in_adobe_rgb(scene())
    assert difference(samples, scene()) > 30
    # Near the edge of sRGB, one level of Adobe RGB is several.
    assert_seen_as(best(samples, file_format, icc_profile=profile), scene(), 3 + 2 * loss(file_format))


def test_colour_profile_with_transparency():
    samples, profile = pictures.in_adobe_rgb(scene(SIZE, SIZE))
    alpha = np.tri(SIZE, dtype=np.uint8) * 255
    data = saved(np.dstack([samples, alpha]), "PNG", icc_profile=profile)
    assert_seen_as(data, over_white(scene(SIZE, SIZE), alpha), 5)


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_fine_detail_in_a_linear_profile_blends_as_in_srgb(channels):
    grey = (noise(101, 68)[..., 0] > 128).astype(np.uint8) * 255
    _, profile = pictures.in_grey_gamma(grey, 1) if channels == 1 else pictures.in_adobe_rgb(scene(), 1)
    samples = np.dstack([grey, grey, grey, 255 - grey // 2])[..., :channels].squeeze()
    assert_seen_as(saved(samples, "PNG", icc_profile=profile), grey, 1)


def test_grey_profile():
    samples, profile = pictures.in_grey_gamma(scene()[..., 0])
    assert_seen_as(saved(samples, "PNG", icc_profile=profile), scene()[..., 0], 2)


@pytest.mark.parametrize("file_format", ["JPEG", "TIFF"])
def test_cmyk_profile(file_format):
    image = Image.new("CMYK", (40, 40), (255, 0, 90, 128))
    data = best(image, file_format, icc_profile=pictures.black_ink_profile())
    assert_seen_as(data, np.full((40, 40), 119, np.uint8), 2)  # L* 50 in sRGB


@pytest.mark.parametrize(
    "profile",
    [
        ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
        pictures.in_adobe_rgb(scene())[1][:150],
        pictures.black_ink_profile(),
        b"junk",
    ],
    ids=["sRGB", "truncated", "for CMYK", "junk"],
)
def test_profiles_that_change_nothing(profile):
    assert_seen_as(saved(scene(), "PNG", icc_profile=profile), scene())


@pytest.mark.parametrize("file_format", ["PNG", "WEBP", "AVIF", "HEIF", "TIFF", "GIF", "MPO"])
def test_the_first_frame_is_taken(file_format):
    first, second = (scene(seed=seed)[..., 0] for seed in (0, 1))
    options, within = FORMATS.get(file_format, ({"quality": 98}, 2))
    data = saved(first, file_format, save_all=True, append_images=[Image.fromarray(second)], **options)
    assert_seen_as(data, first, within)


def test_an_animated_png_gives_its_first_frame_and_not_its_stand_in():
    frames = [Image.fromarray(scene(seed=seed)) for seed in (1, 2)]
    assert_seen_as(
        saved(scene(), "PNG", save_all=True, append_images=frames, default_image=True), scene(seed=1)
    )


@pytest.mark.parametrize("spec", [SQUASH, CROP])
@pytest.mark.parametrize("size", [(1, 1), (3, 1), (1, 3), (1, 20000), (20000, 1)])
@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_tiny_and_thin(spec, size, mode):
    data = saved(Image.new(mode, size, (200, 30, 90)), "PNG")
    assert (ImagePreprocessor(spec).from_bytes(data) == (200, 30, 90)).all()


@pytest.mark.parametrize("file_format", [*FORMATS, "GIF"])
@pytest.mark.parametrize("share", [0.05, 0.5, 0.9])
def test_a_truncated_file_is_refused(file_format, share):
    data = saved(noise(101, 68), file_format)
    with pytest.raises(ServiceError, match="file is truncated") as refusal:
        preprocessor.from_bytes(data[: int(len(data) * share)])
    assert refusal.value.code == Code.INVALID


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"BMW service history, 2019 to 2024", "not an image"),
        (b"\n<!DOCTYPE html><html><svg>", "HTML"),
        (b'<?xml version="1.0"?>\n<svg></svg>', "SVG"),
        (b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom", "video"),
        (b"\0\0\0\x0cJXL \r\n\x87\n", "JPEG XL"),
        (saved(scene(), "EPS"), "PostScript"),
        (saved(scene(), "PDF"), "PDF"),
        (saved(scene(), "JPEG2000"), "JPEG 2000"),
        (saved(scene(), "ICO"), "ICO"),
        (saved(scene(), "PPM"), "Netpbm"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_refused_by_name(data, cause):
    with pytest.raises(ServiceError, match=cause) as refusal:
        preprocessor.from_bytes(data)
    assert refusal.value.code == Code.INVALID


@pytest.mark.parametrize("file_format", [*FORMATS, "GIF"])
def test_damage_gives_pixels_or_a_service_error(file_format):
    intact = saved(scene(), file_format, exif=pictures.exif(6))
    limited = ImagePreprocessor(CROP, max_pixels=1_000_000)

    @settings(derandomize=True, max_examples=40, deadline=None, database=None)
    @given(st.dictionaries(st.integers(0, min(len(intact), 700) - 1), st.integers(0, 255), max_size=4))
    def check(changes):
        data = bytearray(intact)
        for position, value in changes.items():
            data[position] = value
        try:
            assert limited.from_bytes(bytes(data)).shape == (SIZE, SIZE, 3)
        except ServiceError as error:
            assert error.code in (Code.INVALID, Code.TOO_LARGE)

    check()


def test_threads_share_one_preprocessor():
    files = []
    for seed in range(8):
        samples, profile = pictures.in_adobe_rgb(scene(seed=seed))
        files.append(saved(samples, "PNG", icc_profile=profile))
    expected = [preprocessor.from_bytes(data) for data in files]
    with ThreadPoolExecutor(8) as pool:
        assert np.array_equal(list(pool.map(preprocessor.from_bytes, files * 20)), expected * 20)
