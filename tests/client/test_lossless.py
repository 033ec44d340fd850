import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.inputs import pictures
from tests.inputs.pictures import SQUASH, difference, saved, scene, squashed
from twinlens.client.lossless import pil_to_bytes
from twinlens.inputs.images import ImagePreprocessor
from twinlens.wire.errors import ServiceError

seen = ImagePreprocessor(SQUASH).from_bytes
ADOBE, PROFILE = pictures.in_adobe_rgb(scene())
TURNED = {"exif": pictures.exif(6)}
GREY = scene()[..., 0]
CMYK = Image.fromarray(scene()).convert("CMYK")
PALETTE = Image.fromarray(scene()).quantize(4)

FILES = {
    **{
        name: saved(ADOBE, name, icc_profile=PROFILE, **TURNED)
        for name in ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF")
    },
    "alpha": saved(pictures.noise(40, 30, 4), "PNG"),
    "palette with alpha": saved(PALETTE, "PNG", transparency=bytes([0, 90, 255, 255])),
    "GIF": saved(PALETTE, "GIF", transparency=1),
    "colour key": saved(scene() // 128 * 100, "PNG", transparency=(100, 0, 0)),
    "16-bit": saved(GREY.astype(np.uint16) * 257, "PNG", **TURNED),
    "big-endian": saved((GREY.astype(int) * 256).astype(">u2"), "TIFF"),
    "float": saved(GREY.astype(np.float32) / 255, "TIFF", **TURNED),
    "CMYK JPEG": saved(CMYK, "JPEG", icc_profile=pictures.black_ink_profile(), **TURNED),
    "CMYK TIFF": saved(CMYK, "TIFF", compression="jpeg"),
}


@pytest.mark.parametrize("prepare", [lambda image: image, Image.Image.copy], ids=["opened", "copied"])
@pytest.mark.parametrize("name", FILES)
def test_the_server_sees_what_the_file_shows(name, prepare):
    image = prepare(Image.open(io.BytesIO(FILES[name])))
    assert difference(seen(pil_to_bytes(image)), seen(FILES[name])) == 0


@pytest.mark.parametrize("mode", Image.MODES)
def test_every_mode(mode):
    grey = np.tri(40, dtype=np.uint8) * 255
    if mode.startswith("I;16"):
        image = Image.frombytes(mode, (40, 40), grey.repeat(2).tobytes())
    else:
        image = Image.fromarray(grey).convert({"La": "LA", "RGBa": "RGBA"}.get(mode, "RGB")).convert(mode)
    assert difference(seen(pil_to_bytes(image)), squashed(grey)) <= 1


def test_an_opened_jpeg_is_sent_as_it_is_and_stays_usable():
    image = Image.open(io.BytesIO(FILES["JPEG"]))
    assert pil_to_bytes(image) == FILES["JPEG"]
    assert np.array_equal(image, Image.open(io.BytesIO(FILES["JPEG"])))


def test_edits_to_an_opened_jpeg_are_sent():
    painted, unturned = (Image.open(io.BytesIO(saved(scene(), "JPEG", **TURNED))) for _ in range(2))
    painted.paste("red", (0, 0, *painted.size))
    unturned.getexif()[0x0112] = 1
    assert (seen(pil_to_bytes(painted)) == (255, 0, 0)).all()
    assert difference(seen(pil_to_bytes(unturned)), squashed(np.array(unturned))) == 0


def test_a_picture_already_turned_upright_is_not_turned_again():
    data = saved(scene(), "PNG", **TURNED)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert difference(seen(pil_to_bytes(upright)), seen(data)) <= 1


def test_the_current_frame_is_sent():
    frames = saved(scene(), "MPO", save_all=True, append_images=[Image.fromarray(scene(seed=1))], quality=98)
    image = Image.open(io.BytesIO(frames))
    image.seek(1)
    assert difference(seen(pil_to_bytes(image)), squashed(np.array(image))) == 0


def test_unreadable_images():
    closed = Image.new("RGB", (4, 4))
    closed.close()
    for image in (Image.new("RGB", (0, 4)), Image.open(io.BytesIO(FILES["alpha"][:500])), closed):
        with pytest.raises(ServiceError):
            pil_to_bytes(image)
