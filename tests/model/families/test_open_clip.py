"""Checkpoints that open_clip saves, against open_clip. `.ci/vendor-torch` installs it and runs these."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.backends.contract import check_backend
from tests.model.families import foreign
from tests.model.families.support import IMAGES, TEXTS, Payload, assert_agree, int8_weights, refusal, vectors
from twinlens.backends import Placement, load_runtime, parse_backend
from twinlens.inference.export import export
from twinlens.inputs.texts import TextPreprocessor
from twinlens.model import load_model
from twinlens.model.spec import TOWERS

pytestmark = pytest.mark.vendor

TEXT = {"width": 64, "heads": 2, "layers": 2}
VIT = {
    "embed_dim": 48,
    "vision_cfg": {"image_size": 32, "patch_size": 8, "width": 64, "head_width": 32, "layers": 2},
    "text_cfg": TEXT,
}
RESNET = {**VIT, "vision_cfg": {"image_size": 64, "width": 8, "head_width": 32, "layers": [1, 1, 1, 1]}}
SIGLIP = {
    "embed_dim": 64,
    "init_logit_bias": -10,
    "custom_text": True,
    "vision_cfg": {
        "image_size": 32,
        "timm_model_name": "tiny_siglip_tower",
        "timm_pool": "map",
        "timm_proj": "none",
    },
    "text_cfg": {
        **TEXT,
        "context_length": 16,
        "vocab_size": 400,
        "hf_tokenizer_name": "in/the-folder",
        "tokenizer_kwargs": {"clean": "canonicalize"},
        "no_causal_mask": True,
        "proj_bias": True,
        "pool_type": "last",
    },
}
# Two blocks, each with four square layers and two of four times that size. int8 spares one square layer.
BLOCK_WEIGHTS = (2 * 12 - 1) * 64 * 64
SQUASH = {"mean": [0.5] * 3, "std": [0.5] * 3, "resize_mode": "squash"}
REPAIRED = [*TEXTS, "fish &amp;amp; chips, \u201cquoted\u201d \uff21\uff22 caf\u00c3\u00a9"]


def save(folder, config, preprocess=None):
    """Random weights, in the files that open_clip puts on the hub."""
    import open_clip
    from open_clip.push_to_hf_hub import save_for_hf

    (folder / "open_clip_config.json").write_text(
        json.dumps({"model_cfg": config, "preprocess_cfg": preprocess or {}})
    )
    torch.manual_seed(0)
    model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{folder}")
    model.eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.normal_(0, 1 if "token_embedding" in name else weight[0].numel() ** -0.5)
        elif weight.numel() > 1:
            weight.add_(0.1 * torch.randn_like(weight))
    model.logit_scale.fill_(3.0)
    # Gives a ResNet's batch norms the statistics of these images.
    torch.optim.swa_utils.update_bn([torch.stack(list(map(transform, IMAGES)))], model.visual)
    tokenizer = open_clip.get_tokenizer(f"local-dir:{folder}")
    # For its own tokenizer, open_clip would download a copy of OpenAI's to save.
    stand_in = (
        tokenizer
        if hasattr(tokenizer, "save_pretrained")
        else SimpleNamespace(save_pretrained=lambda _: None)
    )
    save_for_hf(model, stand_in, config, folder, safe_serialization=True)

    def expected(texts=TEXTS, images=IMAGES):
        return model.encode_image(torch.stack(list(map(transform, images)))), model.encode_text(
            tokenizer(texts)
        )

    return SimpleNamespace(folder=folder, model=model, tokenizer=tokenizer, expected=expected)


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    return save(tmp_path_factory.mktemp("vit"), VIT | {"quick_gelu": True})


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    return save(tmp_path_factory.mktemp("resnet"), RESNET)


@pytest.fixture(scope="module")
def siglip(tiny_siglip, tmp_path_factory):
    import timm
    import transformers

    @timm.models.register_model
    def tiny_siglip_tower(**options):
        sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 64, "depth": 2, "num_heads": 2}
        return timm.create_model("vit_base_patch16_siglip_224", **sizes | options)

    folder = tmp_path_factory.mktemp("siglip")
    transformers.AutoTokenizer.from_pretrained(tiny_siglip).save_pretrained(folder)
    return save(folder, SIGLIP, SQUASH)


@pytest.fixture(scope="module")
def served(vit, cache_dir):
    return load_model(str(vit.folder), cache_dir)


@pytest.mark.parametrize(("kind", "texts"), [("resnet", REPAIRED), ("siglip", REPAIRED)])
def test_an_export_gives_open_clips_vectors(kind, texts, cache_dir, tmp_path, request):
    saved = request.getfixturevalue(kind)
    export(str(saved.folder), tmp_path)
    model = load_model(str(tmp_path), cache_dir)
    for backend in ("onnxruntime:cpu", "openvino:CPU"):
        assert_agree(vectors(model, backend, texts=texts), saved.expected(texts))
    assert model.spec.logit_scale == pytest.approx(np.exp(3))
    assert model.spec.logit_bias == (-10 if kind == "siglip" else None)


def test_a_checkpoint_serves_as_it_is_in_fp32_int8_and_on_torch(served, vit):
    for backend in ("onnxruntime:cpu", "torch:cpu"):
        assert_agree(vectors(served, backend, texts=REPAIRED), vit.expected(REPAIRED))
    assert_agree(vectors(served, precision="int8"), vit.expected(), least=0.998)
    assert min(int8_weights(served, tower) for tower in TOWERS) >= BLOCK_WEIGHTS


@pytest.mark.parametrize("tower", TOWERS)
def test_the_torch_contract(served, tower):
    check_backend(
        load_runtime("torch").open_backend(served, tower, Placement(parse_backend("torch:cpu"), "fp32", 1)),
        served,
        tower,
    )


def test_the_converted_tokenizer_gives_open_clips_ids(served, vit):
    random = np.random.default_rng(0)
    pieces = [
        *"aeiST'!!_-.,0123 \t\n\u00a0\u00e9\u0301\u00df\u0130\u017f\u732b\u0645\u00bd\U0001f415\u200d",
        "'ll",
        "&lt;",
        "photo",
    ]
    texts = ["x" + "".join(random.choice(pieces, random.integers(1, 90))) for _ in range(500)]
    ours = TextPreprocessor(served.spec.text, served.tokenizer_path)
    np.testing.assert_array_equal([ours.tokenize(text).ids for text in texts], vit.tokenizer(texts))


def test_a_training_checkpoint_takes_quick_gelu_from_the_tag_that_it_started_from(vit, tmp_path, monkeypatch):
    import open_clip

    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "ViT-B-32", VIT)
    weights = {f"module.{name}": weight for name, weight in vit.model.state_dict().items()}
    torch.save({"epoch": 3, "name": "run", "state_dict": weights}, tmp_path / "epoch_3.pt")
    export("ViT-B-32::openai", tmp_path / "out", weights=tmp_path / "epoch_3.pt")
    found = vectors(load_model(str(tmp_path / "out"), tmp_path / "cache"))
    assert_agree(found, vit.expected())
    # The plain GELU would pass the usual limit.
    assert_agree(found[1:], vit.expected()[1:], least=0.999999)


def test_bad_sources_are_one_line_and_no_pickled_object_runs(tmp_path, monkeypatch):
    import open_clip

    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "ViT-B-32", VIT)
    out, file = tmp_path / "out", tmp_path / "epoch_1.pt"
    torch.save({"state_dict": Payload(tmp_path / "ran")}, file)
    assert "could run code" in refusal(export, "ViT-B-32::none", out, weights=file)
    assert "ViT-B-32::TAG" in refusal(export, "ViT-B/32", out, weights=file)
    assert "--weights" in refusal(export, str(file), out)
    assert "laion400m_e31" in refusal(export, "ViT-B-32::laion", out)
    assert "no architecture" in refusal(export, "ViT-Z::openai", out)
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize("kind", ["vit", "resnet"])
def test_open_clips_towers_as_immich_exported_them(kind, served, tmp_path, request):
    import open_clip

    saved = request.getfixturevalue(kind)
    (tmp_path / "tokenizer.json").write_bytes(served.tokenizer_path.read_bytes())
    # Immich pads with the end token, where open_clip pads with 0.
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"pad_token": "<end_of_text>"}))
    folder = foreign.write_immich(
        tmp_path / "model",
        saved.model,
        saved.model.encode_image,
        saved.model.encode_text,
        config=VIT if kind == "vit" else RESNET,
        preprocess=open_clip.get_model_preprocess_cfg(saved.model),
        tokenizer=tmp_path,
    )
    model = load_model(str(folder), tmp_path / "cache")
    # Immich and torchvision round an odd margin differently.
    images = [image.resize((128, 64)) for image in IMAGES]
    assert_agree(vectors(model, images=images), saved.expected(images=images))
    assert int8_weights(model, "text") >= BLOCK_WEIGHTS
