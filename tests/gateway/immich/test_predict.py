"""The protocol and the vectors."""

import email
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from tests.fixtures.servers import picture
from tests.gateway.immich import stock
from tests.gateway.immich.conftest import NLLB, SIGLIP
from tests.gateway.immich.stock import post, post_image, post_text, preview, vector_of
from twinlens.probes import PHOTOS

FACES = '{"facial-recognition":{"detection":{"modelName":"buffalo_l","options":{"minScore":0.7}}}}'
OCR = '{"ocr":{"recognition":{"modelName":"PP-OCRv5_mobile"}},"clip":{"visual":{"modelName":"RN50__openai"}}}'
PHOTO = Image.open(PHOTOS[0]).convert("RGB")


@pytest.fixture(scope="module")
def faces():
    """Stands for Immich's own service: records each form, and gives `reply`, or hangs up if that is None."""
    service = SimpleNamespace(received=[], reply=None)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            form = email.message_from_bytes(
                f"Content-Type: {self.headers['Content-Type']}\n\n".encode() + body
            )
            parts = {
                (part.get_param("name", header="Content-Disposition"), part.get_filename()): part.get_payload(
                    decode=True
                )
                for part in form.get_payload()
            }
            service.received.append((self.path, parts))
            if service.reply:
                self.send_response(service.reply[0])
                self.send_header("Content-Type", "application/json")
                self.send_header("Location", "/elsewhere")
                self.end_headers()
                self.wfile.write(service.reply[1])

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        service.url = f"http://127.0.0.1:{server.server_port}/"
        yield service
        server.shutdown()


@pytest.fixture(scope="module")
def immich(serving_immich, immich_cache, faces):
    def stamps():
        return {path: path.stat().st_ctime_ns for path in immich_cache.rglob("*")}

    before = stamps()
    with serving_immich(f"--forward={faces.url}") as running:
        yield running
    assert stamps() == before, "Immich's cache must stay as it was"


@pytest.fixture(scope="module")
def reference(immich_cache):
    return stock.Service(immich_cache / "clip" / SIGLIP)


def saved(image, file_format, **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return preview(PHOTO.resize((120, 90)), exif=exif)


def with_a_profile():
    from PIL import ImageCms

    # sRGB with its red and blue exchanged.
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"_XYZ").replace(b"bXYZ", b"rXYZ").replace(b"_XYZ", b"bXYZ")
    return preview(PHOTO.resize((120, 90)), icc_profile=swapped)


def transparent():
    image = PHOTO.resize((90, 70))
    image.putalpha(0)
    return saved(image, "PNG")


IMAGES = {
    "preview": lambda: preview(PHOTO.resize((1920, 1440))),
    "odd margin": lambda: preview(PHOTO.resize((64, 103))),
    "webp": lambda: saved(PHOTO.resize((200, 61)), "WEBP"),
    "grey": lambda: saved(PHOTO.convert("L"), "JPEG"),
    "turned": turned,
    "profile": with_a_profile,
    "transparent": transparent,
}


def test_the_probes(immich):
    assert immich.get("/ping") == (200, "pong")
    assert immich.get("/") == (200, '{"message":"Immich ML"}')
    assert immich.get("/readyz") == (200, "ok")
    assert "/predict" in json.loads(immich.get("/openapi.json")[1])["paths"]


@pytest.mark.parametrize("kind", IMAGES)
def test_an_image_gets_immichs_vector_and_its_own_size(immich, reference, kind):
    data = IMAGES[kind]()
    reply = post_image(immich.http, SIGLIP, data)
    assert vector_of(reply) @ reference.image(data) == pytest.approx(1, abs=1e-4)
    fields = json.loads(reply.body)
    assert list(fields) == ["clip", "imageHeight", "imageWidth"]
    assert (fields["imageWidth"], fields["imageHeight"]) == Image.open(io.BytesIO(data)).size


@pytest.mark.parametrize(
    "text",
    ["A red_car.", "a - b", " two\t\r\nlines ", "cafe\u0301 &amp; \u732b", "?!", " ", "long " * 5000],
    ids=lambda text: text[:12],
)
def test_a_text_gets_immichs_vector(immich, reference, text):
    reply = post_text(immich.http, SIGLIP, text, language="de")
    assert vector_of(reply) @ reference.text(text) == pytest.approx(1, abs=1e-5)
    assert list(json.loads(reply.body)) == ["clip"]


def test_nllb_gets_immichs_language_prefix(immich, immich_cache):
    nllb = stock.Service(immich_cache / "clip" / NLLB)
    codes = {None: "", "de": "deu_Latn", "de-CH": "deu_Latn", "en-null": "eng_Latn", "tlh": "eng_Latn"}
    codes |= {"ja": "jpn_Hira", "zh-TW": "zho_Hant"}
    for language, code in codes.items():
        found = vector_of(post_text(immich.http, NLLB, " a  dog", language=language))
        assert found == pytest.approx(nllb.text("a dog", code), abs=1e-4), language
    assert nllb.text("a dog", "deu_Latn") != pytest.approx(nllb.text("a dog", "eng_Latn"), abs=1e-3)


def test_a_name_may_be_written_as_immichs_service_allows(immich):
    names = [SIGLIP, f"immich-app/{SIGLIP}", SIGLIP.replace("__", "::")]
    entries = [{"clip": {"textual": {"modelName": name}}} for name in names]
    assert len({vector_of(post(immich.http, each, text="a cat")).tobytes() for each in entries}) == 1


def test_both_towers_share_a_fingerprint_that_no_other_interface_has(immich, immich_cache, cache_dir):
    from twinlens.model import load_model

    replies = post_text(immich.http, SIGLIP, "a"), post_image(immich.http, SIGLIP, preview(picture(1)))
    [fingerprint] = {reply.headers["twinlens-fingerprint"] for reply in replies}
    assert fingerprint not in (
        None,
        load_model(str(immich_cache / "clip" / SIGLIP), cache_dir).spec.fingerprint,
    )
    assert immich.metric("twinlens_items_total", stage="encode", kind="image") > 0


VISUAL, TEXTUAL = ({"clip": {tower: {"modelName": SIGLIP}}} for tower in ("visual", "textual"))


@pytest.mark.parametrize(
    ("entries", "inputs", "status", "cause"),
    [
        ("{", {"text": "a"}, 422, "entries"),
        ({}, {"text": "a"}, 422, "entries"),
        ({"clip": {"textual": {}}}, {"text": "a"}, 422, "entries"),
        ({"clip": VISUAL["clip"] | TEXTUAL["clip"]}, {"text": "a"}, 422, "entries"),
        (TEXTUAL, {}, 400, "needs a text"),
        (VISUAL, {"text": "a"}, 400, "needs one image"),
        (VISUAL, {"image": b""}, 400, "empty"),
        (VISUAL, {"image": b"words"}, 400, "not an image"),
        (VISUAL, {"image": preview(PHOTO)[:3000]}, 400, "truncated"),
        ({"clip": {"textual": {"modelName": "ViT-B-33"}}}, {"text": "a"}, 404, "'ViT-B-33'"),
        (
            {"clip": {"textual": {"modelName": "google/siglip2-base-patch16-224"}}},
            {"text": "a"},
            404,
            "google/",
        ),
    ],
)
def test_a_bad_call_is_told_why_and_harms_no_other(immich, entries, inputs, status, cause):
    reply = post(immich.http, entries, **inputs)
    assert reply.status == status
    assert cause in json.loads(reply.body)["message"]
    assert cause in immich.log
    assert np.linalg.norm(vector_of(post_image(immich.http, SIGLIP, preview(picture(2))))) == pytest.approx(1)


@pytest.mark.parametrize(
    ("entries", "reply"),
    [
        (FACES, (200, b'{"facial-recognition": [], "score": 1.50}')),
        (OCR, (500, b"{}")),
        (FACES, (307, b"{}")),
    ],
)
def test_other_tasks_and_their_replies_pass_unchanged(immich, faces, entries, reply):
    faces.reply, faces.received[:], photo = reply, [], preview(PHOTO)
    found = post(immich.http, entries, image=photo)
    assert (found.status, found.body, found.headers["Content-Type"]) == (*reply, "application/json")
    assert faces.received == [("/predict", {("entries", None): entries.encode(), ("image", "blob"): photo})]


def test_a_face_service_that_fails_is_an_error(immich, faces):
    faces.reply = None
    reply = post(immich.http, FACES, image=b"photo")
    assert (reply.status, b"did not answer" in reply.body) == (502, True)
