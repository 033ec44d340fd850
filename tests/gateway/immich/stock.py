"""Immich's two sides, with none of twinlens's code: the requests of its server, and the vectors of its service."""

import http.client
import io
import json
import string
from types import SimpleNamespace
from urllib.parse import urlsplit

import numpy as np
import onnxruntime
from PIL import Image
from tokenizers import Tokenizer

_BOUNDARY = b"----formdata-undici-012345678901"


def post(url, entries, image=None, text=None):
    """The bytes and headers of Node's `fetch` with a FormData."""
    entries = entries if isinstance(entries, str) else json.dumps(entries, separators=(",", ":"))
    parts = [b'name="entries"\r\n\r\n' + entries.encode()]
    if image is not None:
        parts.append(
            b'name="image"; filename="blob"\r\nContent-Type: application/octet-stream\r\n\r\n' + image
        )
    if text is not None:
        parts.append(b'name="text"\r\n\r\n' + text.encode())
    body = b"".join(b"--%b\r\nContent-Disposition: form-data; %b\r\n" % (_BOUNDARY, part) for part in parts)
    headers = {
        "content-type": f"multipart/form-data; boundary={_BOUNDARY.decode()}",
        "accept": "*/*",
        "accept-language": "*",
        "sec-fetch-mode": "cors",
        "user-agent": "node",
        "accept-encoding": "gzip, deflate",
    }
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=900)
    try:
        connection.request("POST", "/predict", body + b"--%b--\r\n" % _BOUNDARY, headers)
        reply = connection.getresponse()
        return SimpleNamespace(status=reply.status, headers=reply.headers, body=reply.read())
    finally:
        connection.close()


def post_image(url, name, image):
    return post(url, {"clip": {"visual": {"modelName": name}}}, image=image)


def post_text(url, name, text, **options):
    return post(url, {"clip": {"textual": {"modelName": name, "options": options}}}, text=text)


def vector_of(reply):
    assert reply.status == 200, reply.body
    return np.array(json.loads(json.loads(reply.body)["clip"]))


def preview(picture, **options):
    """A JPEG as Immich's server saves one."""
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=80, subsampling="4:4:4", **options)
    return file.getvalue()


class Service:
    """Bare ONNX Runtime in fp32, with Pillow's full decode and resize, one item a call."""

    def __init__(self, folder, options=None):
        def read(name):
            return json.loads((folder / name).read_bytes())

        self._pictures, self._words = read("visual/preprocess_cfg.json"), read("config.json")["text_cfg"]
        self._tokenizer = Tokenizer.from_file(str(folder / "textual/tokenizer.json"))
        length = self._words.get("context_length", 77)
        pad_id = self._tokenizer.token_to_id(read("textual/tokenizer_config.json")["pad_token"])
        self._tokenizer.enable_truncation(length)
        self._tokenizer.enable_padding(length=length, pad_id=pad_id)
        self._visual, self._textual = (
            onnxruntime.InferenceSession(folder / tower / "model.onnx", options, ["CPUExecutionProvider"])
            for tower in ("visual", "textual")
        )

    def image(self, data):
        config, picture = self._pictures, Image.open(io.BytesIO(data)).convert("RGB")
        size = int(np.ravel(config["size"])[0])
        sides = [int(side / min(picture.size) * size) for side in picture.size]
        resized = np.asarray(picture.resize(sides, Image.Resampling[config["interpolation"].upper()]))
        left, top = ((side - size) // 2 for side in sides)
        pixels = resized[None, top : top + size, left : left + size]
        if self._visual.get_inputs()[0].type == "tensor(float)":
            pixels = np.moveaxis((pixels / 255 - config["mean"]) / config["std"], 3, 1).astype(np.float32)
        return self._visual.run(None, {"image": pixels})[0][0]

    def text(self, text, prefix=""):
        text = " ".join(text.split())
        if self._words.get("tokenizer_kwargs", {}).get("clean") == "canonicalize":
            text = "".join(each for each in text if each not in string.punctuation).lower()
        ids = np.array([self._tokenizer.encode(prefix + text).ids], np.int32)
        return self._textual.run(None, {"text": ids})[0][0]
