"""Downloads, by the hub's own client from a stand-in on loopback."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download

from tests.model.families.support import refusal
from twinlens.inference.export import export
from twinlens.model import cache, load_model


@pytest.fixture
def hub(fake_hub, tiny_siglip2, tmp_path):
    """With one repository, which also holds files that twinlens has no use for."""
    folder = shutil.copytree(tiny_siglip2, tmp_path / "published")
    for name in ("pytorch_model.bin", "flax_model.msgpack"):
        (folder / name).write_text("unused")
    fake_hub.repositories["org/model"] = folder
    return fake_hub


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def test_only_what_is_needed_is_downloaded_and_the_cache_then_works_anywhere_alone(hub, go_offline, tmp_path):
    first = load_model("org/model", tmp_path / "cache")
    assert "model.safetensors" in hub.fetched
    assert not {"pytorch_model.bin", "flax_model.msgpack"} & set(hub.fetched)

    go_offline()
    shutil.rmtree(constants.HF_HUB_CACHE)
    moved = (tmp_path / "cache").rename(tmp_path / "moved")
    second = load_model("org/model", moved)
    assert second.spec == first.spec
    second.graph("image").unlink()
    assert load_model("org/model", moved).graph("image").is_file()


@pytest.mark.parametrize("state", ["online", "offline", "limiting", "down"])
def test_a_model_in_the_standard_cache_is_not_downloaded_again(
    state, hub, go_offline, tiny_siglip2, cache_dir, tmp_path
):
    for path in tiny_siglip2.iterdir():
        hf_hub_download("org/model", path.name)
    hub.fetched.clear()
    hub.failures += {"limiting": [429] * 9, "down": [503] * 9}.get(state, [])
    if state == "offline":
        go_offline()
    model = load_model("org/model", tmp_path / "cache")
    assert model.spec.fingerprint == load_model(str(tiny_siglip2), cache_dir).spec.fingerprint
    assert hub.fetched == []


def test_a_download_is_stored_once_and_other_programs_find_it(hub, go_offline, tmp_path):
    model = load_model("org/model", tmp_path / "cache")
    go_offline()
    assert (model.source / "model.safetensors").samefile(hf_hub_download("org/model", "model.safetensors"))


def test_a_standard_cache_on_another_file_system_is_copied_from(hub, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))

    monkeypatch.setattr(os, "link", refuse)
    assert (load_model("org/model", tmp_path / "cache").source / "model.safetensors").stat().st_nlink == 1


def test_a_standard_cache_that_cannot_be_written_is_done_without(hub, tmp_path, monkeypatch):
    (tmp_path / "home").touch()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "home/hub"))
    source = load_model("org/model", tmp_path / "cache").source
    assert {path.name for path in source.parent.iterdir()} == {"org--model", "org--model.lock"}


def test_damage_in_the_standard_cache_is_not_built_from(hub, tiny_siglip2, cache_dir, tmp_path):
    config = Path(hf_hub_download("org/model", "preprocessor_config.json")).resolve()
    config.write_text(config.read_text().replace("0.5", "0.4"))
    assert load_model("org/model", tmp_path / "cache").spec.image.mean == (0.5, 0.5, 0.5)


def test_the_downloads_of_the_first_release_are_kept(hub, tiny_siglip2, tmp_path):
    source = tmp_path / "cache" / cache.FORMAT / "checkpoints/org--model"
    for path in tiny_siglip2.iterdir():
        hf_hub_download("org/model", path.name, local_dir=source)
    hub.fetched.clear()
    assert load_model("org/model", tmp_path / "cache").source == source
    assert hub.fetched == []


def test_a_revision_is_a_model_of_its_own(hub, go_offline, tiny_clip, cache_dir, tmp_path):
    hub.repositories["org/model@refs/pr/1"] = tiny_clip
    pinned = load_model("org/model@refs/pr/1", tmp_path / "cache")
    assert pinned.spec.fingerprint == load_model(str(tiny_clip), cache_dir).spec.fingerprint
    assert load_model("org/model", tmp_path / "cache").spec.fingerprint != pinned.spec.fingerprint
    assert "has no branch, tag or commit v9" in refusal(load_model, "org/model@v9", tmp_path / "cache")

    go_offline()
    commit = json.loads((pinned.source / ".origin").read_text())[1]
    assert load_model(f"org/model@{commit}", tmp_path / "cache").spec.fingerprint == pinned.spec.fingerprint


def test_an_update_leaves_no_file_of_the_revision_before(hub, tiny_clip, tmp_path):
    load_model("org/model", tmp_path / "cache")
    newer = hub.repositories["org/model"] = shutil.copytree(tiny_clip, tmp_path / "newer")
    (newer / "model.safetensors").rename(newer / "model-1.safetensors")
    shutil.rmtree(tmp_path / "cache/v1/names")
    source = load_model("org/model", tmp_path / "cache").source
    assert [path.name for path in source.glob("*.safetensors")] == ["model-1.safetensors"]


def test_a_rate_limit_is_waited_out_but_not_for_ever(hub, tmp_path):
    hf_hub_download("org/model", "config.json")  # part of a model is nothing to fall back on
    hub.failures += [429] * 7
    assert "429" in refusal(load_model, "org/model", tmp_path / "cache")
    assert hub.failures == [429] * 2
    assert load_model("org/model", tmp_path / "cache").graph("text").is_file()


def test_a_private_repository_and_no_network_are_one_line(hub, go_offline, tmp_path):
    assert "HF_TOKEN" in refusal(load_model, "org/private", tmp_path / "cache")
    go_offline()
    assert "cannot download org/model" in refusal(load_model, "org/model", tmp_path / "cache")


@pytest.mark.parametrize(
    ("call", "model_type", "cause"),
    [
        (load_model, "siglip2", "NaFlex"),
        (export, "siglip2", "NaFlex"),
        (load_model, "align", "twinlens export"),
    ],
)
def test_an_unsupported_model_is_refused_from_its_config(call, model_type, cause, hub, tmp_path):
    (hub.repositories["org/model"] / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert cause in refusal(call, "org/model", tmp_path / "out")
    assert hub.fetched == ["config.json"]


def test_a_chinese_clip_name_leads_to_its_checkpoint(hub, tmp_path):
    name, repository = "CN-CLIP/ViT-L-14-336", "OFA-Sys/chinese-clip-vit-large-patch14-336px"
    assert f"twinlens export {repository} " in refusal(load_model, name, tmp_path / "cache")
    assert "ViT-B-16" in refusal(load_model, "CN-CLIP/RN50", tmp_path / "cache")
    hub.repositories[repository] = hub.repositories["org/model"]
    export(name, tmp_path / "out")
    assert (tmp_path / "out/twinlens.json").is_file()
