"""pytorch_model.bin, as torch itself saves it."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

from tests.fixtures.checkpoints import reference_image_vectors, reference_text_vectors
from tests.model.families.support import IMAGES, TEXTS, Payload, assert_agree, refusal, vectors
from twinlens.model import load_model
from twinlens.model.readers import find_layout
from twinlens.model.readers.pickled import read_tensors

both_formats = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "before-1.6"])


@pytest.fixture
def weights(tiny_clip, tmp_path):
    folder = shutil.copytree(
        tiny_clip, tmp_path / "checkpoint", ignore=shutil.ignore_patterns("*.safetensors")
    )
    return folder / "pytorch_model.bin"


@both_formats
def test_tensors_are_those_that_torch_saved(zipped, tmp_path):
    base = torch.arange(60.0).reshape(3, 4, 5)
    saved = {
        "whole": base,
        "view": base[1:, ::2].permute(2, 0, 1),
        "scalar": torch.tensor(4.5),
        "half": base.half(),
        "bfloat16": base.bfloat16(),
        "positions": torch.arange(7).expand(2, -1),
        "parameter": torch.nn.Parameter(base + 1),
    }
    torch.save(saved, tmp_path / "weights.bin", _use_new_zipfile_serialization=zipped)
    found = read_tensors(tmp_path / "weights.bin")
    for name, tensor in saved.items():
        np.testing.assert_array_equal(
            found[name]().astype(np.float32), tensor.detach().float().numpy(), strict=True
        )


def test_it_serves_without_torch(weights, tiny_clip, tmp_path):
    torch.save(transformers.AutoModel.from_pretrained(tiny_clip).state_dict(), weights)
    script = (
        "import sys; sys.modules.update(torch=None, transformers=None)\n"
        "from pathlib import Path; from twinlens.model import load_model\n"
        "load_model(sys.argv[1], Path(sys.argv[2]))"
    )
    subprocess.run([sys.executable, "-c", script, weights.parent, tmp_path / "cache"], check=True)
    expected = reference_image_vectors(tiny_clip, IMAGES), reference_text_vectors(tiny_clip, TEXTS)
    assert_agree(vectors(load_model(str(weights.parent), tmp_path / "cache")), expected)


@both_formats
def test_an_object_is_refused_and_not_run(zipped, weights, tmp_path):
    torch.save({"weight": Payload(tmp_path / "ran")}, weights, _use_new_zipfile_serialization=zipped)
    assert "could run code" in refusal(load_model, str(weights.parent), tmp_path / "cache")
    assert not (tmp_path / "ran").exists()


@both_formats
def test_a_cut_file_is_one_line(zipped, weights, tiny_clip, tmp_path):
    state = transformers.AutoModel.from_pretrained(tiny_clip).state_dict()
    torch.save(state, weights, _use_new_zipfile_serialization=zipped)
    os.truncate(weights, weights.stat().st_size - 100)
    assert "cannot read the model" in refusal(load_model, str(weights.parent), tmp_path / "cache")


def test_a_repository_that_has_open_clips_weights_too_is_still_read_from_those():
    theirs = ["open_clip_config.json", "open_clip_pytorch_model.bin", "tokenizer.json"]
    files = ["config.json", "preprocessor_config.json", "pytorch_model.bin", *theirs]
    assert find_layout("laion", files).select(files) == theirs
