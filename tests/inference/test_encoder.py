import shutil
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.fixtures.checkpoints import TINY_DIMENSIONS, reference_image_vectors, reference_text_vectors
from twinlens import probes
from twinlens.backends import openvino, parse_backend
from twinlens.inference.encoder import Choice, Encoder
from twinlens.inference.selection import choose
from twinlens.inputs.images import ImagePreprocessor
from twinlens.inputs.texts import TextPreprocessor
from twinlens.model import cache, load_model
from twinlens.model.feed import Feed
from twinlens.model.spec import TOWERS
from twinlens.wire.errors import Code, ServiceError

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


@pytest.mark.parametrize("backend", ["onnxruntime:cpu", "openvino:CPU"])
@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("family", ["tiny_siglip2", "tiny_clip"])
def test_no_vector_depends_on_its_batch(family, precision, backend, cache_dir, request):
    model = load_model(str(request.getfixturevalue(family)), cache_dir)
    with open_encoder(model, backend, precision) as encoder:
        for tower in TOWERS:
            inputs = model.reference(tower).inputs
            singly = np.concatenate([encoder.encode(tower, item[None], alone=True) for item in inputs])
            items = np.random.default_rng(0).integers(len(inputs), size=2 * encoder.batch_size(tower) + 3)
            # In int8, a difference in the last bit can tip a rounding.
            least = 0.9999 if precision == "int8" else 0.999999
            assert (encoder.encode(tower, inputs[items]) * singly[items]).sum(1).min() > least


class Echo:
    """A back end of fixed sizes, whose vector is an item's first values."""

    description, batch_sizes, concurrency = "echo", (2, 4), 1

    def __init__(self, scale=1):
        self.scale, self.calls = scale, []

    def run(self, batch, *, alone=False):
        self.calls.append(batch)
        return batch.reshape(len(batch), -1)[:, :TINY_DIMENSIONS].astype(np.float32) * self.scale


def test_a_batch_is_cut_and_padded_to_the_sizes_of_the_back_end(tiny_siglip2, cache_dir):
    model, backend = load_model(str(tiny_siglip2), cache_dir), Echo()
    batch = np.random.default_rng(0).integers(1, 255, (9, 32, 32, 3), np.uint8)
    vectors = Encoder(model, {"image": backend}).encode("image", batch)
    assert [len(call) for call in backend.calls] == [4, 4, 2]
    expected = Echo().run(batch)
    np.testing.assert_allclose(vectors, expected / np.linalg.norm(expected, axis=1, keepdims=True), rtol=1e-6)


def test_short_clip_prompts_run_only_to_their_end_token(tiny_clip, cache_dir):
    model, backend = load_model(str(tiny_clip), cache_dir), Echo()
    Encoder(model, {"text": backend}).encode("text", ids(model, ["a cat", "long " * 99, "a red dog"]))
    feed = Feed(model.folder, model.spec.text, {"ids": ["batch", "length"]})
    assert [feed(call)["ids"].shape[1] for call in backend.calls] == [5, 77]


@pytest.mark.parametrize("scale", [np.nan, np.inf, 0])
def test_output_without_a_direction_is_a_retryable_error(scale, tiny_siglip2, cache_dir):
    encoder = Encoder(load_model(str(tiny_siglip2), cache_dir), {"image": Echo(scale)})
    with pytest.raises(ServiceError, match="not finite") as raised:
        encoder.encode("image", np.ones((1, 32, 32, 3), np.uint8))
    assert raised.value.code == Code.UNAVAILABLE


@pytest.mark.parametrize("wrong", [-1, np.nan])
@pytest.mark.parametrize("backend", ["openvino:CPU", "openvino:GPU"])
def test_a_back_end_that_is_wrong_only_in_its_largest_batch_is_refused(
    backend, wrong, tiny_siglip2, tmp_path, monkeypatch
):
    model = load_model(str(tiny_siglip2), tmp_path)
    inputs, expected = model.reference("image")

    def run(batch, alone=False):
        vectors = expected[[[np.array_equal(item, each) for each in inputs].index(True) for item in batch]]
        vectors[15:] *= wrong
        return vectors

    faulty = SimpleNamespace(description="faulty", batch_sizes=(1, 8, 16), run=run, close=list)
    monkeypatch.setattr(openvino, "check", lambda _: ("fp32",))
    monkeypatch.setattr(openvino, "open_backend", lambda *_: faulty)
    with pytest.raises(ServiceError, match=r"faulty disagrees .* in a batch of 16"):
        choose(model, backend, threads=1, towers=("image",))


def test_a_tower_that_is_not_loaded_is_refused(tiny_siglip2, cache_dir):
    with pytest.raises(ServiceError, match="the text tower is not loaded"):
        Encoder(load_model(str(tiny_siglip2), cache_dir), {"image": Echo()}).batch_size("text")


def test_wrong_weights_do_not_pass_the_reference_check(tiny_siglip2, tmp_path, monkeypatch):
    model = load_model(str(tiny_siglip2), tmp_path)
    weights = np.memmap(model.folder / "text.weights", np.float32, "r+")
    weights[: len(weights) // 2] *= -1
    weights.flush()
    monkeypatch.setattr("twinlens.model.Model._checked", lambda _, name: model.folder / name)  # no repair
    with pytest.raises(ServiceError, match="disagrees with the model's reference text vectors") as raised:
        open_encoder(model)
    assert raised.value.code == Code.SETUP


@pytest.mark.parametrize("writable", [True, False])
@pytest.mark.parametrize("damage", [np.zeros_like, np.flip], ids=["refused", "wrong vectors"])
@pytest.mark.parametrize("backend", ["openvino:CPU", "onnxruntime:cpu"])
def test_a_compiled_tower_that_does_not_work_is_compiled_again(
    backend, damage, writable, tiny_siglip2, tmp_path, monkeypatch, caplog
):
    model = load_model(str(tiny_siglip2), tmp_path)
    choice = Choice(parse_backend(backend), {"image": "fp32"})
    Encoder.open(model, choice, threads=1, towers=("image",)).close()
    (folder,) = (path for path in model.folder.glob(f"image-{choice.backend.runtime}-*") if path.is_dir())
    largest = max(folder.iterdir(), key=lambda path: path.stat().st_size)
    words = np.memmap(largest, np.uint32, "r+", shape=largest.stat().st_size // 4)
    stretch = words if damage is np.zeros_like else words[len(words) // 4 : len(words) // 2]
    stretch[:] = damage(stretch).copy()
    # As after a change of driver, the cache itself sees nothing wrong.
    monkeypatch.setattr(cache, "ensure", lambda *a, real=cache.ensure: a[0] if a[0].exists() else real(*a))
    if not writable:
        monkeypatch.setattr(shutil, "rmtree", lambda *_, **__: None)

    inputs, expected = model.reference("image")
    for _ in range(2):
        with closing(Encoder.open(model, choice, threads=1, towers=("image",))) as encoder:
            assert np.vecdot(encoder.encode("image", inputs), expected).min() > 0.9999
    assert caplog.text.count(str(folder)) == (1 if writable else 2)


@pytest.mark.real_model
def test_the_default_model_agrees_with_transformers():
    model = load_model("google/siglip2-base-patch16-224", Path.home() / ".cache/twinlens")
    # None of these is a probe as it stands, so `auto` has not seen them.
    images = [ImageOps.mirror(Image.open(photo)) for photo in probes.PHOTOS]
    images += [image.crop((40, 10, image.width - 70, image.height - 20)) for image in images]
    with open_encoder(model, "auto", "auto") as encoder:
        found = encoder.encode("image", pixels(model, images)), encoder.encode("text", ids(model, TEXTS))
    expected = reference_image_vectors(model.source, images), reference_text_vectors(model.source, TEXTS)
    for vectors, reference in zip(found, expected, strict=True):
        cosines = (vectors * reference).sum(1)
        assert cosines.mean() >= 0.999
        assert cosines.min() >= 0.99
    assert model.spec.logit_scale == pytest.approx(112.67, abs=0.01)
    assert model.spec.logit_bias == pytest.approx(-16.77, abs=0.01)
