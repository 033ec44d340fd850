"""The route that gives the page at / a photo's vector and preview."""

import base64
import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.fixtures.servers import picture, png
from tests.gateway.http.support import b64, reference, refusal, saved
from twinlens.wire.requests import PREVIEW


@pytest.mark.parametrize(
    ("kind", "size", "orientation", "expected"),
    [
        ("HEIF", (600, 300), 1, (480, 240)),
        ("TIFF", (300, 600), 1, (240, 480)),
        ("JPEG", (2000, 1500), 6, (360, 480)),
        ("PNG", (40, 30), 1, (40, 30)),
        ("PNG", (2000, 1), 1, (480, 1)),
    ],
)
def test_a_preview_is_the_whole_upright_picture_and_is_never_enlarged(web, kind, size, orientation, expected):
    image = picture(1, size)
    image.getexif()[0x0112] = orientation
    reply = web.post("/page/photo", files={"photo": saved(image, kind)}).json()
    preview = Image.open(io.BytesIO(base64.b64decode(reply["preview"])))
    assert (preview.format, preview.size) == ("JPEG", expected)
    upright = ImageOps.exif_transpose(image).resize(expected)
    assert np.abs(np.asarray(preview, int) - np.asarray(upright)).mean() < 6


def test_the_vector_is_the_models_and_a_bad_file_is_refused(web, tiny_siglip2):
    vector = web.post("/page/photo", files={"photo": png(1)}).json()["vector"]
    np.testing.assert_allclose(vector, reference(tiny_siglip2, [picture(1)])[0], atol=1e-4)
    assert "truncated" in refusal(web.post("/page/photo", files={"photo": png(1)[:200]}), 400)


def test_a_client_cannot_ask_for_previews(web):
    asked = {"data": [{"blob": b64(png(1))}], "execEndpoint": "/", "parameters": {PREVIEW: 480}}
    reply = web.post("/post", json=asked)
    assert reply.json()["data"][0]["embedding"]
    assert "preview" not in reply.text
