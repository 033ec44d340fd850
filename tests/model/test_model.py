import errno
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from twinlens.model import load_model
from twinlens.model.checkpoint import Checkpoint
from twinlens.wire.errors import Code, ServiceError


def refusal(*args, **kwargs):
    with pytest.raises(ServiceError) as raised:
        load_model(*args, **kwargs)
    assert raised.value.code == Code.SETUP
    assert "\n" not in raised.value.message
    return raised.value.message


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def copy(tiny_siglip2, tmp_path):
    return shutil.copytree(tiny_siglip2, tmp_path / "checkpoint")


def test_the_spec_comes_from_the_checkpoint(tiny_siglip2, tiny_siglip, tiny_clip, cache_dir):
    siglip2, siglip, clip = (
        load_model(str(f), cache_dir).spec for f in (tiny_siglip2, tiny_siglip, tiny_clip)
    )
    assert (siglip2.image.resize, siglip2.image.filter, siglip2.text.pad_id) == ("squash", "bilinear", 0)
    assert (siglip.image.resize, siglip.image.filter, siglip.text.pad_id) == ("squash", "bicubic", 1)
    assert (clip.image.resize, clip.text.context_length, clip.text.trimmable) == ("crop", 77, True)
    assert (siglip.logit_scale, siglip.logit_bias) == pytest.approx((np.exp(3), -4))
    assert (clip.logit_scale, clip.logit_bias) == (pytest.approx(np.exp(3.5)), None)


def test_a_model_survives_pickling(tiny_clip, cache_dir):
    model = load_model(str(tiny_clip), cache_dir)
    assert pickle.loads(pickle.dumps(model)) == model


def test_the_fingerprint_follows_content_and_preprocessing_but_not_the_path(tiny_siglip2, copy, cache_dir):
    def fingerprint(folder, **options):
        return load_model(str(folder), cache_dir, **options).spec.fingerprint

    original = fingerprint(tiny_siglip2)
    assert fingerprint(copy) == fingerprint(copy, resize="squash") == original
    assert fingerprint(copy, resize="crop") != original

    weights = copy / "model.safetensors"
    before = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-4] + np.float32(0.5).tobytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert fingerprint(copy) != original


def test_sharded_bfloat16_weights_are_read(tiny_siglip2, copy, cache_dir):
    import torch
    import transformers

    (copy / "model.safetensors").unlink()
    halved = transformers.AutoModel.from_pretrained(tiny_siglip2, dtype=torch.bfloat16)
    halved.save_pretrained(copy, max_shard_size="100kB")
    assert len(list(copy.glob("*.safetensors"))) > 1
    found, exact = (load_model(str(f), cache_dir).reference("text").vectors for f in (copy, tiny_siglip2))
    assert (found * exact).sum(1).min() > 0.999


def test_a_name_that_can_be_neither_folder_nor_repository_is_one_line(tmp_path):
    assert "neither a folder nor a model" in refusal(str(tmp_path / "no/such"), tmp_path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda f: (f / "tokenizer.json").unlink(), "tokenizer.json"),
        (lambda f: (f / "config.json").write_text("{"), "cannot read the model"),
        (lambda f: os.truncate(f / "model.safetensors", 999), "cannot read the model"),
        (lambda f: edit(f / "config.json", model_type="bert"), "model_type is bert"),
        (lambda f: edit(f / "config.json", model_type="clip"), "it lacks 'text_projection.weight'"),
    ],
)
def test_a_bad_checkpoint_is_one_line(damage, cause, copy, tmp_path):
    damage(copy)
    assert cause in refusal(str(copy), tmp_path / "cache")


def test_a_full_disk_is_one_line_and_leaves_nothing_behind(tiny_siglip2, tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(np, "savez", full)
        assert "No space left on device" in refusal(str(tiny_siglip2), tmp_path)
    assert not list(tmp_path.rglob("*.onnx"))
    assert load_model(str(tiny_siglip2), tmp_path).graph("text").is_file()


@pytest.mark.parametrize("victim", ["image.weights", "manifest.json", "spec.json"])
def test_a_half_written_cache_is_built_again(victim, tiny_siglip2, tmp_path):
    model = load_model(str(tiny_siglip2), tmp_path)
    whole = (model.folder / victim).stat().st_size
    os.truncate(model.folder / victim, whole // 2)
    Path(f"{model.folder}.draft/left-by-a-crash").mkdir(parents=True)
    assert load_model(str(tiny_siglip2), tmp_path) == model
    assert (model.folder / victim).stat().st_size == whole


START = """
import logging, sys
from pathlib import Path
from twinlens.model import load_model
from twinlens.inference.selection import choose
logging.basicConfig(level="INFO", stream=sys.stdout)
print(choose(load_model(sys.argv[1], Path(sys.argv[2])), "onnxruntime", threads=1))
heavy = {"onnx", "onnxruntime", "openvino", "huggingface_hub", "filelock", "tokenizers", "PIL"}
print(sorted(heavy & set(sys.modules)))
"""


def test_replicas_starting_together_build_once_and_a_later_one_loads_nothing_heavy(tiny_siglip2, tmp_path):
    def start():
        command = [sys.executable, "-c", START, tiny_siglip2, tmp_path]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    def files():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}

    outputs = [process.communicate()[0] for process in [start() for _ in range(3)]]
    assert "".join(outputs).count("Building the graphs") == 1
    assert sum("Trying" in output for output in outputs) == 1
    (choice,) = {output.splitlines()[-2] for output in outputs}

    before = files()
    assert start().communicate()[0].splitlines() == [choice, "[]"]
    assert files() == before


@pytest.mark.parametrize(
    ("family", "released"),
    [
        ("tiny_siglip2", "7ea8eb12862b38a8"),
        ("tiny_siglip", "4fcd06b44c654837"),
        ("tiny_clip", "00980553b8d5cd8f"),
    ],
)
def test_fingerprints_are_those_of_the_first_release(family, released, tmp_path, monkeypatch, request):
    """The key is fixed here, since transformers writes its version into what it saves."""
    monkeypatch.setattr(Checkpoint, "key", lambda _: "0123456789abcdef")
    assert load_model(str(request.getfixturevalue(family)), tmp_path).spec.fingerprint == released


@pytest.mark.real_model
def test_the_default_models_fingerprint_never_changes():
    """Users' saved vectors carry it, and are refused beside any other."""
    model = load_model("google/siglip2-base-patch16-224", Path.home() / ".cache/twinlens")
    assert model.spec.fingerprint == "5c16698459808e8c"
