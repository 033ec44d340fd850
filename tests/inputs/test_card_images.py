"""Through nvImageCodec itself: its software decoder, and the card's if there is one."""

import asyncio
import io
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from tests.inputs.pictures import CROP, SQUASH, exif, in_adobe_rgb
from twinlens import probes
from twinlens.backends import machine
from twinlens.inputs.decoders import Decoders
from twinlens.inputs.images import ImagePreprocessor
from twinlens.wire.errors import ServiceError

card_images = pytest.importorskip("twinlens.inputs.card_images")

DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"
SQUASH, CROP = replace(SQUASH, size=224), replace(CROP, size=224)
PHOTO = Image.open(probes.PHOTOS[0]).resize((2001, 1003))


def jpeg(picture=PHOTO, **options):
    picture.save(file := io.BytesIO(), "JPEG", **{"quality": 98} | options)
    return file.getvalue()


def assert_near(pixels, expected):
    difference = np.abs(pixels.astype(int) - expected)
    assert difference.mean() < 0.7
    assert difference.max() <= 12


@pytest.fixture(scope="module")
def card():
    return card_images.CardPreprocessor(CROP, 10**8, DEVICE)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_and_cropped_as_on_the_host(orientation, card):
    file, taken = jpeg(exif=exif(orientation)), card.taken
    assert_near(card.from_bytes(file), ImagePreprocessor(CROP).from_bytes(file))
    assert card.taken == taken + 1


def test_a_photo_that_the_host_would_decode_at_half_scale_agrees_with_pillow():
    card, file = card_images.CardPreprocessor(SQUASH, 10**8, DEVICE), jpeg(PHOTO.resize((2689, 1795)))
    assert_near(card.from_bytes(file), np.array(Image.open(io.BytesIO(file)).resize((224, 224), 2)))
    assert card.taken == 1


@pytest.mark.parametrize(("gamma", "taken"), [(2.2, 1), (1.0, 0)])
def test_a_profile_is_applied(gamma, taken, card):
    pixels, profile = in_adobe_rgb(np.array(PHOTO.resize((200, 100))), gamma)
    file, before = jpeg(Image.fromarray(pixels).resize(PHOTO.size), icc_profile=profile), card.taken
    assert_near(card.from_bytes(file), ImagePreprocessor(CROP).from_bytes(file))
    assert card.taken == before + taken


def test_other_files_get_the_host_s_very_pixels(card):
    files = jpeg(progressive=True), jpeg(keep_rgb=True), *(jpeg(PHOTO.convert(m)) for m in ("CMYK", "L"))
    taken = card.taken
    for file in (*files, probes.PHOTOS[0].read_bytes()):
        np.testing.assert_array_equal(card.from_bytes(file), ImagePreprocessor(CROP).from_bytes(file))
    assert card.taken == taken


def test_the_host_s_refusals_hold(card):
    with pytest.raises(ServiceError, match="is truncated"):
        card.from_bytes(jpeg()[:-20_000])
    with pytest.raises(ServiceError, match="max_pixels"):
        card_images.CardPreprocessor(CROP, 10**6, DEVICE).from_bytes(jpeg())


def test_a_picture_that_was_never_written_is_not_taken_for_the_one_before(card, monkeypatch):
    card.from_bytes(jpeg())
    monkeypatch.setattr(card, "_decoder", type("Idle", (), {"decode": lambda *_, image, params: image}))
    other = jpeg(PHOTO.rotate(180))
    np.testing.assert_array_equal(card.from_bytes(other), ImagePreprocessor(CROP).from_bytes(other))


def test_a_decoder_that_gets_colours_wrong_fails_the_probes(card, monkeypatch):
    monkeypatch.setattr(card, "_decode", lambda file, real=card._decode: real(file).flip(2))
    with pytest.raises(RuntimeError, match="differ from the host's"):
        card.verify()


def decode_until(decoders, file, is_done):
    async def run():
        end = time.monotonic() + 120
        while not is_done():
            assert time.monotonic() < end
            assert_near(await decoders.decode(file, ()), expected)
            await asyncio.sleep(0.3)
        return await decoders.decode(file, ())

    expected = ImagePreprocessor(SQUASH).from_bytes(file)
    return asyncio.run(run()), expected


def test_the_card_s_process_joins_in_and_its_death_costs_no_picture(caplog):
    caplog.set_level("INFO")
    file = jpeg(PHOTO.resize((2689, 1795)))
    with closing(Decoders(SQUASH, 10**8, 1, 120, DEVICE)) as decoders:
        card = decoders._light._card
        pixels, expected = decode_until(decoders, file, lambda: card.is_ready and card.is_free)
        assert_near(pixels, expected)
        assert not np.array_equal(pixels, expected), "the host decoded it"

        card._starts_left = 0
        psutil.Process(card._process._process.pid).kill()
        np.testing.assert_array_equal(*decode_until(decoders, file, lambda: "has failed" in caplog.text))


def test_a_card_that_cannot_be_used_is_named_and_done_without(caplog):
    with closing(Decoders(SQUASH, 10**8, 1, 120, "cuda:99")) as decoders:
        refused = "No JPEGs will be decoded on cuda:99"
        np.testing.assert_array_equal(*decode_until(decoders, jpeg(), lambda: refused in caplog.text))


@pytest.mark.parametrize(
    ("backend", "expected"),
    [("auto", "cuda:0"), ("onnxruntime:tensorrt:1", "cuda:1"), ("cpu", ""), ("openvino:GPU", "")],
)
def test_only_a_card_that_the_back_end_may_use_decodes(backend, expected, monkeypatch):
    monkeypatch.setattr(machine, "has_device", lambda _: True)
    assert machine.decoding_card(backend) == expected
    monkeypatch.setattr(machine, "has_device", lambda _: False)
    assert machine.decoding_card(backend) == ""
