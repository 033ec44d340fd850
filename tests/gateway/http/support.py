import base64
import io

import numpy as np
import pillow_heif
from PIL import Image

from tests.fixtures.checkpoints import reference_image_vectors, reference_text_vectors
from tests.fixtures.servers import png

KEY = "open-sesame"
LONG_TEXT = "a photo of the cat " * 100
# The tiny SigLIP2 model's.
SCALE, BIAS = np.exp(3.0), -4.0


def b64(data):
    return base64.b64encode(data).decode()


def data_uri(seed):
    return f"data:image/png;base64,{b64(png(seed))}"


def saved(image, kind):
    file = io.BytesIO()
    if kind == "HEIF":
        pillow_heif.from_pillow(image).save(file, quality=90)
    else:
        image.save(file, kind, exif=image.getexif())
    return file.getvalue()


def reference(folder, items):
    """transformers' vectors for texts and PIL images."""
    encoders = {False: reference_text_vectors, True: reference_image_vectors}
    return np.concatenate([encoders[isinstance(item, Image.Image)](folder, [item]) for item in items])


def cosines(folder, query, candidates):
    own, *others = reference(folder, [query, *candidates])
    return np.array(others) @ own


def softmax(cosine):
    weights = np.exp(SCALE * cosine)
    return weights / weights.sum()


def sigmoid(cosine):
    return 1 / (1 + np.exp(-(SCALE * cosine + BIAS)))


def refusal(response, status):
    """The message of an error, which must have this status and the common shape."""
    assert response.status_code == status, response.text
    body = response.json()
    assert body["error"].keys() == {"message", "type", "param", "code"}
    assert body["message"] == body["error"]["message"]
    return body["message"]
