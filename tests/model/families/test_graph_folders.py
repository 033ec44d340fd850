"""Immich's and clip-as-service's folders, against the torch modules that their graphs came from."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
import transformers

from tests.fixtures.checkpoints import (
    TINY_DIMENSIONS,
    TINY_IMAGE_SIZE,
    reference_image_vectors,
    reference_text_vectors,
)
from tests.model.families import foreign
from tests.model.families.support import IMAGES, TEXTS, assert_agree, int8_weights, refusal, vectors
from twinlens.backends.precompiled import find_network
from twinlens.inference.selection import choose
from twinlens.model import load_model

CLIP_PREPROCESS = {
    "size": [TINY_IMAGE_SIZE] * 2,
    "mean": [0.48145466, 0.4578275, 0.40821073],
    "std": [0.26862954, 0.26130258, 0.27577711],
    "interpolation": "bicubic",
    "resize_mode": "shortest",
}
SIGLIP_PREPROCESS = {
    **CLIP_PREPROCESS,
    "size": TINY_IMAGE_SIZE,
    "mean": [0.5] * 3,
    "std": [0.5] * 3,
    "resize_mode": "squash",
}
CLIP_CONFIG = {"embed_dim": TINY_DIMENSIONS, "text_cfg": {}}
SIGLIP_CONFIG = {
    "embed_dim": TINY_DIMENSIONS,
    "init_logit_bias": -10,
    "text_cfg": {"context_length": 64, "tokenizer_kwargs": {"clean": "canonicalize"}},
}
# Two blocks, each with four square layers and two of twice that size. int8 spares one square layer.
BLOCK_WEIGHTS = (2 * 8 - 1) * 64 * 64


def towers_of(checkpoint):
    model = transformers.AutoModel.from_pretrained(checkpoint).eval().requires_grad_(False)
    return (
        model,
        lambda pixels: model.get_image_features(pixel_values=pixels).pooler_output,
        lambda *tokens: model.get_text_features(*tokens).pooler_output,
    )


def expected_of(checkpoint, texts=TEXTS):
    return reference_image_vectors(checkpoint, IMAGES), reference_text_vectors(checkpoint, texts)


@pytest.fixture(scope="module")
def older(tiny_siglip, tmp_path_factory):
    folder = tmp_path_factory.mktemp("older")
    settings = {"config": SIGLIP_CONFIG, "preprocess": SIGLIP_PREPROCESS, "tokenizer": tiny_siglip}
    foreign.write_immich(folder, *towers_of(tiny_siglip), **settings)
    foreign.loosen_weights(folder / "visual/model.onnx")
    # Unlike transformers, open_clip reads an underscore as a space.
    expected = expected_of(tiny_siglip, [text.replace("_", " ") for text in TEXTS])
    return SimpleNamespace(folder=folder, expected=expected)


@pytest.fixture(scope="module")
def newer(tiny_clip, tmp_path_factory):
    folder = tmp_path_factory.mktemp("newer")
    settings = {"config": CLIP_CONFIG, "preprocess": CLIP_PREPROCESS, "tokenizer": tiny_clip}
    foreign.write_immich(folder, *towers_of(tiny_clip), **settings, newer=True)
    return SimpleNamespace(folder=folder, expected=expected_of(tiny_clip))


@pytest.fixture(scope="module")
def multilingual(newer, tiny_siglip2, tmp_path_factory):
    """CLIP's image tower, and the masked mean of a case-sensitive XLM-RoBERTa."""
    folder = shutil.copytree(newer.folder, tmp_path_factory.mktemp("m-clip"), dirs_exist_ok=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_siglip2)
    tokenizer.save_pretrained(folder / "textual")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.XLMRobertaConfig(
        vocab_size=len(tokenizer), pad_token_id=0, initializer_range=0.1, **sizes
    )
    parts = torch.nn.ModuleList([transformers.XLMRobertaModel(config), torch.nn.Linear(64, TINY_DIMENSIONS)])
    parts.eval().requires_grad_(False)

    def encode(ids, mask):
        return parts[1]((parts[0](ids, mask)[0] * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))

    example = torch.ones(1, 77, dtype=torch.int32)
    examples = {"input_ids": example, "attention_mask": example.clone().tril(9)}
    foreign.write_graph(folder / "textual/model.onnx", parts, encode, examples)
    tokens = tokenizer(TEXTS, padding=True, truncation=True, max_length=77, return_tensors="pt")
    return SimpleNamespace(
        folder=folder, expected=(newer.expected[0], encode(tokens.input_ids, tokens.attention_mask).numpy())
    )


@pytest.fixture(scope="module")
def custom(tiny_clip, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clip-as-service")
    model, encode_image, encode_text = towers_of(tiny_clip)
    pixels = {"pixel_values": torch.zeros(2, 3, TINY_IMAGE_SIZE, TINY_IMAGE_SIZE)}
    foreign.write_graph(folder / "visual.onnx", model, encode_image, pixels, free_batch=True)
    ids = torch.ones(2, 77, dtype=torch.int64)
    tokens = {"input_ids": ids, "attention_mask": ids.tril(9)}
    foreign.write_graph(folder / "textual.onnx", model, encode_text, tokens, free_batch=True)
    shutil.copy(tiny_clip / "tokenizer.json", folder)
    return folder


@pytest.mark.parametrize("backend", ["onnxruntime:cpu", "openvino:CPU"])
@pytest.mark.parametrize("kind", ["older", "newer", "multilingual"])
def test_an_immich_folder_gives_its_modules_vectors_in_fp32_and_int8(kind, backend, cache_dir, request):
    made = request.getfixturevalue(kind)
    model = load_model(str(made.folder), cache_dir)
    assert_agree(vectors(model, backend), made.expected)
    assert_agree(vectors(model, backend, "int8"), made.expected, least=0.998)
    assert min(int8_weights(model, "image"), int8_weights(model, "text")) >= BLOCK_WEIGHTS
    assert (model.folder / "tokens.npy").is_file(), "the token table must leave the graph"


def test_auto_measures_a_graph_of_fixed_batch_against_fp32(older, cache_dir, caplog):
    caplog.set_level("INFO", "twinlens")
    model = load_model(str(older.folder), cache_dir)
    choose(model, "onnxruntime:cpu", threads=1)
    assert sum("int8" in message and "cosine" in message for message in caplog.messages) == 2


def test_the_starting_bias_in_the_config_is_not_taken_for_a_trained_one(older, cache_dir):
    spec = load_model(str(older.folder), cache_dir).spec
    assert (spec.logit_scale, spec.logit_bias) == (None, None)


def test_resize_crop_gives_the_vectors_that_immich_stores(older, tiny_siglip, cache_dir):
    def as_immich_crops(image):
        short = min(image.size)
        width, height = (int(side / short * TINY_IMAGE_SIZE) for side in image.size)
        left, top = (width - TINY_IMAGE_SIZE) // 2, (height - TINY_IMAGE_SIZE) // 2
        return image.resize((width, height)).crop((left, top, left + TINY_IMAGE_SIZE, top + TINY_IMAGE_SIZE))

    squashing, cropping = (load_model(str(older.folder), cache_dir, resize=way) for way in (None, "crop"))
    expected = reference_image_vectors(tiny_siglip, list(map(as_immich_crops, IMAGES)))
    assert_agree(vectors(cropping)[:1], [expected])
    assert np.vecdot(vectors(squashing)[0], expected).min() < 0.99
    assert cropping.spec.fingerprint != squashing.spec.fingerprint


def test_files_for_other_runtimes_leave_the_fingerprint_alone(older, cache_dir, tmp_path):
    folder = shutil.copytree(older.folder, tmp_path / "model")
    for name in ("visual/model.armnn", "visual/rknpu/rk3588/model.rknn", "textual/openvino/cached.blob"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"compiled")
    assert len({load_model(str(f), cache_dir).spec.fingerprint for f in (folder, older.folder)}) == 1


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("visual/preprocess_cfg.json", {"size": 48}, "not an image of 48 pixels"),
        ("visual/preprocess_cfg.json", {"size": [32, 48]}, "only squares"),
        ("visual/preprocess_cfg.json", {"resize_mode": "longest"}, "resize_mode is longest"),
        ("config.json", {"text_cfg": {}}, "not 77 token ids"),
        ("config.json", {"embed_dim": 512}, "512"),
        ("textual/tokenizer_config.json", {"pad_token": "[PAD]"}, "lacks the pad token [PAD]"),
    ],
)
def test_a_config_that_contradicts_its_graphs_is_one_line(file, changes, cause, older, tmp_path):
    folder = shutil.copytree(older.folder, tmp_path / "model")
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    assert cause in refusal(load_model, str(folder), tmp_path / "cache")


def test_an_immich_cache_with_one_tower_names_what_it_lacks(older, tmp_path):
    folder = shutil.copytree(older.folder, tmp_path / "model", ignore=shutil.ignore_patterns("textual"))
    assert "lacks textual/model.onnx" in refusal(load_model, str(folder), tmp_path / "cache")


def test_torch_refuses_a_folder_of_graphs(older, cache_dir):
    assert "has only graphs" in refusal(vectors, load_model(str(older.folder), cache_dir), "torch:cpu")


def test_a_name_downloads_immichs_repository_and_a_compiled_file_only_when_asked(older, fake_hub, tmp_path):
    published = shutil.copytree(older.folder, tmp_path / "published")
    compiled = ["visual/model.armnn", "visual/rknpu/rk3588/model.rknn", "visual/rknpu/rk3566/model.rknn"]
    for name in compiled:
        (published / name).parent.mkdir(parents=True, exist_ok=True)
        (published / name).write_text(name)
    fake_hub.repositories["immich-app/ViT-B-16-SigLIP__webli"] = published

    model = load_model("ViT-B-16-SigLIP::webli", tmp_path / "cache", resize="squash")
    assert_agree(vectors(model), older.expected)
    assert not set(compiled) & set(fake_hub.fetched)

    fake_hub.fetched.clear()
    model = load_model("ViT-B-16-SigLIP__webli", tmp_path / "cache")
    assert model.spec.fingerprint == load_model(str(older.folder), tmp_path, resize="crop").spec.fingerprint
    for _ in range(2):
        assert find_network(model, "", [compiled[1]], "convert it").read_text() == compiled[1]
    assert fake_hub.fetched == [compiled[1]]
    assert "convert it" in refusal(find_network, model, "", ["visual/rknpu/rk3576/model.rknn"], "convert it")


def test_a_clip_as_service_folder_gives_its_modules_vectors(custom, tiny_clip, cache_dir):
    model = load_model(str(custom), cache_dir)
    # Its padding, 0, is also this vocabulary's start token, which the mask must keep.
    # clip-as-service crops with torchvision, which rounds an odd margin its own way.
    images = [image.resize((64, 32)) for image in IMAGES]
    expected = reference_image_vectors(tiny_clip, images), reference_text_vectors(tiny_clip, TEXTS)
    assert_agree(vectors(model, images=images), expected)


def test_a_clip_as_service_folder_without_a_tokenizer_gets_openais(custom, tiny_clip, fake_hub, tmp_path):
    folder = shutil.copytree(custom, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer.json"))
    assert f"put a copy at {folder}/tokenizer.json" in refusal(load_model, str(folder), tmp_path / "cache")
    fake_hub.repositories["openai/clip-vit-base-patch32"] = tiny_clip
    model = load_model(str(folder), tmp_path / "cache")
    assert model.tokenizer_path.read_bytes() == (tiny_clip / "tokenizer.json").read_bytes()


@pytest.mark.parametrize("kind", ["older", "newer", "multilingual"])
def test_the_fp16_graphs_that_gpus_get_agree_on_the_cpu(kind, cache_dir, request):
    model = load_model(str(request.getfixturevalue(kind).folder), cache_dir)
    assert_agree(vectors(model, precision="fp16"), vectors(model), least=0.999)


def test_a_graph_keeps_what_only_a_branch_reads_and_may_use_twinlens_own_names(older, cache_dir, tmp_path):
    text = """<ir_version: 9, opset_import: ["": 17]>
    tower (int64[n, 64] ids) => (float[n, 64] vectors) <bool always = {1}> {
        embeddings = Cast <to = 1> (ids)
        vectors = If (always) <
            then_branch = yes () => (float[n, 64] a) { a = Identity (embeddings) },
            else_branch = no () => (float[n, 64] b) { b = Neg (embeddings) }
        >
    }"""
    folder = shutil.copytree(older.folder, tmp_path / "model")
    onnx.save(onnx.parser.parse_model(text), folder / "textual/model.onnx")
    ids, found = load_model(str(folder), cache_dir).reference("text")
    np.testing.assert_allclose(found, ids / np.linalg.norm(ids, axis=1, keepdims=True), atol=1e-6)
