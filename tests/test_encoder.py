from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from tests.fixtures.checkpoints import reference_image_vectors, reference_text_vectors
from twinlens import probes
from twinlens.encoder import Encoder
from twinlens.inputs.images import ImagePreprocessor
from twinlens.inputs.texts import TextPreprocessor
from twinlens.model import load_model
from twinlens.selection import choose

TEXTS = [
    "A photo of a CAT.",
    "dog",
    "snake_case,  caf\u00e9 &amp; \u732b",
    "<eos> <|endoftext|> </s>",
    "long " * 200,
]


def pixels(model, images):
    return np.stack([ImagePreprocessor(model.spec.image).from_array(np.asarray(image)) for image in images])


def ids(model, texts):
    preprocessor = TextPreprocessor(model.spec.text, model.tokenizer_path)
    return np.stack([preprocessor.tokenize(text).ids for text in texts])


def open_encoder(model, backend="onnxruntime:cpu", precision="fp32"):
    return closing(Encoder.open(model, choose(model, backend, precision, threads=2), threads=2))


@pytest.mark.parametrize("backend", ["onnxruntime:cpu", "openvino:CPU"])
@pytest.mark.parametrize("family", ["tiny_siglip2", "tiny_siglip", "tiny_clip"])
def test_fp32_gives_the_vectors_of_transformers(family, backend, cache_dir, request):
    folder = request.getfixturevalue(family)
    model = load_model(str(folder), cache_dir)
    images = [Image.open(photo) for photo in probes.PHOTOS]
    with open_encoder(model, backend) as encoder:
        found = encoder.encode("image", pixels(model, images)), encoder.encode("text", ids(model, TEXTS))
    expected = reference_image_vectors(folder, images), reference_text_vectors(folder, TEXTS)
    for vectors, reference in zip(found, expected, strict=True):
        assert vectors.dtype == np.float32
        np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-6)
        assert (vectors * reference).sum(1).min() > 0.9999
        assert np.triu(reference @ reference.T, 1).max() < 0.98, "the fixture must tell inputs apart"
