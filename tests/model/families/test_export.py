"""`twinlens export` on checkpoints that transformers saves."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from tests.fixtures.checkpoints import TINY_IMAGE_SIZE, reference_image_vectors, reference_text_vectors
from tests.model.families.support import IMAGES, TEXTS, Payload, assert_agree, refusal, vectors
from twinlens import cli
from twinlens.inference.export import export
from twinlens.inputs.spec import ImageSpec, TextSpec
from twinlens.model import load_model


@pytest.fixture(scope="module")
def exported(tiny_clip, tmp_path_factory):
    out = tmp_path_factory.mktemp("exported")
    export(str(tiny_clip), out)
    return out


@pytest.fixture
def pickled(tiny_siglip, tmp_path):
    """As older checkpoints are, OpenAI's among them."""
    folder = shutil.copytree(tiny_siglip, tmp_path / "pickled")
    torch.save(transformers.AutoModel.from_pretrained(folder).state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    return folder


def test_an_export_serves_without_torch(exported, tiny_clip, tmp_path):
    script = (
        "import sys; sys.modules.update(torch=None, transformers=None)\n"
        "from pathlib import Path; from twinlens.model import load_model\n"
        "load_model(sys.argv[1], Path(sys.argv[2]))"
    )
    subprocess.run([sys.executable, "-c", script, exported, tmp_path], check=True)
    model = load_model(str(exported), tmp_path)
    assert_agree(
        vectors(model), (reference_image_vectors(tiny_clip, IMAGES), reference_text_vectors(tiny_clip, TEXTS))
    )
    assert model.spec.logit_scale == pytest.approx(np.exp(3.5))


def test_the_command_exports_pickled_weights_from_the_hub(
    pickled, tiny_siglip, fake_hub, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(cli, "log_to_stderr", lambda: None)
    (pickled / "flax_model.msgpack").write_text("unused")
    fake_hub.repositories["org/old"] = pickled
    assert cli.main(["export", "org/old", str(tmp_path / "new/out")]) == 0
    assert "text tower: least cosine" in capsys.readouterr().out
    assert "flax_model.msgpack" not in fake_hub.fetched
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["out"]

    model = load_model(str(tmp_path / "new/out"), tmp_path / "cache")
    expected = reference_image_vectors(tiny_siglip, IMAGES), reference_text_vectors(tiny_siglip, TEXTS)
    assert_agree(vectors(model), expected)
    assert model.spec.logit_bias == -4


@pytest.mark.parametrize(("family", "stored"), [("tiny_siglip2", "siglip"), ("tiny_clip", "clip")])
def test_the_clean_up_that_format_1_names_is_that_of_transformers(family, stored, tmp_path, request):
    checkpoint, texts = (
        request.getfixturevalue(family),
        ["C++", "C#", "AC/DC &amp; \u201cfriends\u201d", "a cat."],
    )
    export(str(checkpoint), tmp_path / "out")
    manifest = json.loads((tmp_path / "out/twinlens.json").read_text())
    assert (manifest["format"], manifest["text"]["clean"]) == (1, stored)
    found = vectors(load_model(str(tmp_path / "out"), tmp_path / "cache"), texts=texts)
    assert_agree(found[1:], [reference_text_vectors(checkpoint, texts)])


def test_another_family_is_traced(tiny_clip, tiny_siglip2, tmp_path):
    """Chinese-CLIP's text tower is a BERT, which needs its padding masked."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_siglip2)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ChineseCLIPConfig(
        text_config={**sizes, "vocab_size": len(tokenizer), "initializer_range": 0.3},
        vision_config={**sizes, "image_size": TINY_IMAGE_SIZE, "patch_size": 8},
        projection_dim=48,
    )
    torch.manual_seed(0)
    library = transformers.ChineseCLIPModel(config).eval().requires_grad_(False)
    processor = transformers.CLIPImageProcessorPil.from_pretrained(tiny_clip)
    for part in (library, tokenizer, processor):
        part.save_pretrained(tmp_path / "checkpoint")
    assert "twinlens export" in refusal(load_model, str(tmp_path / "checkpoint"), tmp_path / "cache")

    export(str(tmp_path / "checkpoint"), tmp_path / "out")
    tokens = tokenizer(TEXTS, padding=True, truncation=True, max_length=77, return_tensors="pt")
    expected = (
        library.get_image_features(**processor(IMAGES, return_tensors="pt")).pooler_output,
        library.get_text_features(**tokens).pooler_output,
    )
    assert_agree(vectors(load_model(str(tmp_path / "out"), tmp_path / "cache")), expected)


def test_preprocessing_that_twinlens_cannot_match_fails_the_export_and_leaves_nothing(tiny_clip, tmp_path):
    folder = shutil.copytree(tiny_clip, tmp_path / "checkpoint")
    config = folder / "preprocessor_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rescale_factor": 1 / 100}))
    assert "image vectors would differ" in refusal(export, str(folder), tmp_path / "out")
    assert list(tmp_path.iterdir()) == [folder]


def test_a_pickle_with_objects_is_refused_and_not_run(pickled, tmp_path):
    torch.save({"weight": Payload(tmp_path / "ran")}, pickled / "pytorch_model.bin")
    assert "could run code" in refusal(export, str(pickled), tmp_path / "out")
    assert not (tmp_path / "ran").exists()


def test_missing_weights_are_not_made_up(pickled, tmp_path):
    weights = torch.load(pickled / "pytorch_model.bin")
    del weights["text_model.head.bias"]
    torch.save(weights, pickled / "pytorch_model.bin")
    assert "text_model.head.bias" in refusal(export, str(pickled), tmp_path / "out")


@pytest.mark.parametrize("taken", ["out", "out/notes.txt"])
def test_nothing_is_overwritten(taken, tiny_clip, tmp_path):
    (tmp_path / taken).parent.mkdir(exist_ok=True)
    (tmp_path / taken).write_text("mine")
    assert "already exists" in refusal(export, str(tiny_clip), tmp_path / "out")
    assert (tmp_path / taken).read_text() == "mine"


def test_a_failed_rknn_step_leaves_no_folder(exported, tmp_path):
    assert "no SoC 'rk9999'" in refusal(export, str(exported), tmp_path / "out", rknn_socs=["rk9999"])
    assert "rknn-toolkit2" in refusal(export, str(exported), tmp_path / "out", rknn_socs=["rk3588"])
    assert not list(tmp_path.iterdir())


def test_format_1_opens_and_a_later_format_is_refused(exported, tmp_path):
    folder = shutil.copytree(exported, tmp_path / "model")
    manifest = shutil.copy(Path(__file__).with_name("format-1.json"), folder / "twinlens.json")
    spec = load_model(str(folder), tmp_path / "cache").spec
    assert spec.image == ImageSpec(32, "crop", "lanczos", (0.4, 0.5, 0.6), (0.2, 0.25, 0.3), 36, "even", 8)
    assert spec.text == TextSpec("whitespace", 77, 1, trimmable=True)
    assert (spec.dimensions, spec.logit_scale, spec.logit_bias) == (64, 33.5, -4.25)

    manifest.write_text(json.dumps({"format": 2}))
    assert "format 2" in refusal(load_model, str(folder), tmp_path / "cache")
