"""Awkward inputs, and twinlens's vectors for them."""

from contextlib import closing

import numpy as np
import onnx
import pytest
from PIL import Image

from twinlens import probes
from twinlens.backends import parse_backend
from twinlens.inference.encoder import Choice, Encoder
from twinlens.inputs.images import ImagePreprocessor
from twinlens.inputs.texts import TextPreprocessor
from twinlens.model.spec import TOWERS
from twinlens.wire.errors import Code, ServiceError

# With odd and even margins, which libraries round differently when they crop.
SIZES = [(97, 64), (64, 99), (200, 61), (45, 130), (70, 64), (33, 31)]
IMAGES = [Image.open(p).convert("RGB").resize(size) for p, size in zip(probes.PHOTOS, SIZES, strict=True)]
TEXTS = [
    "A photo of a CAT.",
    "dog",
    "!!wow!!! it's  3.14, isn't_it?\t(yes)",
    "caf\u00e9 \u732b \U0001f415 \u0130stanbul",
    "long " * 200,
]


def vectors(model, backend="onnxruntime:cpu", precision="fp32", images=IMAGES, texts=TEXTS):
    pictures, words = (
        ImagePreprocessor(model.spec.image),
        TextPreprocessor(model.spec.text, model.tokenizer_path),
    )
    choice = Choice(parse_backend(backend), dict.fromkeys(TOWERS, precision))
    with closing(Encoder.open(model, choice, threads=1, trial=True)) as encoder:
        return (
            encoder.encode("image", np.stack([pictures.from_array(np.asarray(image)) for image in images])),
            encoder.encode("text", np.stack([words.tokenize(text).ids for text in texts])),
        )


def assert_agree(found, expected, least=0.9999):
    for ours, theirs in zip(found, expected, strict=True):
        theirs = np.asarray(theirs) / np.linalg.norm(theirs, axis=1, keepdims=True)
        assert np.vecdot(ours, theirs).min() >= least
        assert np.triu(theirs @ theirs.T, 1).max() < 0.995, "the model must tell inputs apart"


def int8_weights(model, tower):
    """How many of a tower's weights the int8 pass has rewritten."""
    graph = onnx.load(model.graph(tower, "int8"), load_external_data=False).graph
    return sum(np.prod(t.dims) for t in graph.initializer if t.data_type == t.INT8 and len(t.dims) == 2)


def refusal(call, *args, **kwargs):
    with pytest.raises(ServiceError) as raised:
        call(*args, **kwargs)
    assert raised.value.code == Code.SETUP
    assert "\n" not in raised.value.message
    return raised.value.message


class Payload:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()
