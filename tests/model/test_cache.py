"""Damage in the cache, caches from twinlens 0.1, and checkpoints that change while they are served."""

import errno
import json
import os
import pickle
import shutil
from pathlib import Path

import filelock
import numpy as np
import pytest

from tests.fixtures.checkpoints import reference_text_vectors
from tests.model.families.support import TEXTS, assert_agree, refusal, vectors
from twinlens.backends import load_runtime, parse_backend
from twinlens.inference.encoder import Choice, Encoder
from twinlens.inference.selection import choose
from twinlens.inputs.texts import TextPreprocessor
from twinlens.model import cache, load_model
from twinlens.model.feed import Feed
from twinlens.model.libraries import library_of


def flip(path, at=None, bit=1):
    """As a failing disk does: the size and the time of the last write stay."""
    before, content = path.stat(), bytearray(path.read_bytes())
    content[len(content) // 2 if at is None else at] ^= bit
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def stored_files(folder):
    return {
        path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"
    }


def start(name, cache_dir, *, repair=False):
    """What a server does with texts, and its spec and vectors."""
    model = load_model(str(name), cache_dir)
    if repair:
        model.repair()
    choice = choose(model, "onnxruntime:cpu", "int8", threads=1, towers=("text",))
    if repair:
        return None
    words = TextPreprocessor(model.spec.text, model.tokenizer_path)
    encoder = Encoder.open(model, choice, threads=1, towers=("text",))
    return model.spec, encoder.encode("text", np.stack([words.tokenize(text).ids for text in TEXTS])).tolist()


@pytest.fixture
def read_only(monkeypatch):
    """Permissions would not stop root."""

    def begin(inside):
        root, real = inside.parents[1], filelock.FileLock.acquire

        def acquire(lock, *arguments, **options):
            if Path(lock.lock_file).is_relative_to(root):
                raise OSError(errno.EROFS, os.strerror(errno.EROFS))
            return real(lock, *arguments, **options)

        monkeypatch.setattr(cache, "is_writable", lambda path: not path.is_relative_to(root))
        monkeypatch.setattr(filelock.FileLock, "acquire", acquire)

    return begin


@pytest.fixture
def downloaded(fake_hub, tiny_siglip2, tmp_path):
    fake_hub.repositories["org/model"] = tiny_siglip2
    model = load_model("org/model", tmp_path)
    fake_hub.fetched.clear()
    return model


def test_a_flipped_bit_in_any_file_changes_no_answer_and_a_repair_undoes_it(tiny_siglip2, tmp_path):
    expected, whole = start(tiny_siglip2, tmp_path), stored_files(tmp_path)
    assert {"spec.json", "tokens.npy", "weights", "tokenizer.pieces"} <= {path.name for path in whole}
    for path, content in whole.items():
        flip(
            path, at=-1 if path.name == "tokens.npy" else None
        )  # there, in a row that these texts leave alone
        assert start(tiny_siglip2, tmp_path) == expected, path
        start(tiny_siglip2, tmp_path, repair=True)
        assert path.read_bytes() == content or path.parent.name == "choices", path


@pytest.mark.parametrize("name", ["tokenizer.pieces", "text.reference.npz", "text.weights"])
def test_a_model_that_is_already_loaded_repairs_what_it_opens(name, tiny_siglip2, tmp_path):
    model = load_model(str(tiny_siglip2), tmp_path)
    whole = (model.folder / name).read_bytes()
    flip(model.folder / name)
    vectors(model)
    assert (model.folder / name).read_bytes() == whole


def test_a_repair_compiles_a_damaged_tower_again(tiny_siglip2, tmp_path):
    start(tiny_siglip2, tmp_path)
    (weights,) = tmp_path.glob("v1/models/*/text-onnxruntime-*/weights")
    whole = weights.read_bytes()
    flip(weights)
    start(tiny_siglip2, tmp_path, repair=True)
    assert weights.read_bytes() == whole


def test_no_flipped_bit_turns_a_record_into_another(tmp_path):
    cache.remember(tmp_path / "record", ["int8", 0.25])
    for at in range((tmp_path / "record").stat().st_size):
        for bit in range(8):
            cache.remember(tmp_path / "record", ["int8", 0.25])
            flip(tmp_path / "record", at, 1 << bit)
            assert cache.recall(tmp_path / "record") is None


@pytest.mark.parametrize(("at", "bit"), [(128 + 5, 1), (21, 2), (0, 1)], ids=["row", "byte order", "header"])
def test_a_damaged_token_table_is_named_and_deleting_it_helps(at, bit, tiny_siglip2, tmp_path):
    def gather():
        model = load_model(str(tiny_siglip2), tmp_path)
        feed = Feed(model.folder, model.spec.text, {"embeddings": ["batch", 64, 64]})
        return feed(np.zeros((1, 64), np.int32))["embeddings"]

    expected, (table,) = gather(), tmp_path.rglob("tokens.npy")
    flip(table, at, bit)
    assert f"{table} is damaged" in refusal(gather)
    table.unlink()
    np.testing.assert_array_equal(gather(), expected)


def test_a_read_only_cache_names_the_damaged_file(downloaded, read_only, tmp_path):
    read_only(downloaded.folder)
    flip(downloaded.folder / "image.weights")
    assert f"{downloaded.folder}/image.weights is damaged" in refusal(downloaded.graph, "image")
    flip(downloaded.folder / "spec.json")
    assert f"{downloaded.folder}/spec.json is damaged" in refusal(load_model, "org/model", tmp_path)


def test_a_damaged_download_is_fetched_again_or_named(downloaded, fake_hub, tiny_siglip2, tmp_path):
    weights = downloaded.source / "model.safetensors"
    flip(weights)
    shutil.rmtree(downloaded.folder)
    assert load_model("org/model", tmp_path) == downloaded
    assert fake_hub.fetched == ["model.safetensors"]

    flip(weights)
    downloaded.repair()
    assert weights.read_bytes() == (tiny_siglip2 / weights.name).read_bytes()

    flip(weights)
    fake_hub.repositories.clear()
    assert str(weights) in refusal(downloaded.checked_source)


def weights_in(model):
    return sorted(path.name for path in model.folder.rglob("*.weights"))


@pytest.mark.parametrize("writable", [True, False])
def test_a_download_keeps_only_compiled_towers_and_another_back_end_works_offline(
    writable, downloaded, fake_hub, read_only, tiny_siglip2, tmp_path, monkeypatch, caplog
):
    caplog.set_level("INFO")
    expected = start("org/model", tmp_path)
    assert weights_in(downloaded) == []
    assert not (downloaded.folder / "tokens.npy").exists()
    fake_hub.repositories.clear()
    caplog.clear()
    start("org/model", tmp_path, repair=True)
    if not writable:
        read_only(downloaded.folder)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    assert start("org/model", tmp_path) == expected
    assert "Building" not in caplog.text

    for backend in ("openvino:CPU", "torch:cpu"):
        assert_agree(vectors(downloaded, backend)[1:], [reference_text_vectors(tiny_siglip2, TEXTS)])
    assert weights_in(downloaded) == list(tmp_path.glob("scratch/*")) == []
    assert ("is read-only" in caplog.text) != writable


def test_graphs_stay_while_anyone_uses_them(downloaded, tmp_path):
    with downloaded.using_graphs():
        start("org/model", tmp_path)
        assert "image.weights" in weights_in(downloaded)
    assert weights_in(downloaded) == []


def test_a_cache_for_other_machines_keeps_its_graphs(downloaded, tmp_path):
    cache.keep_graphs(tmp_path)
    start("org/model", tmp_path)
    assert weights_in(downloaded) == ["image.weights", "int8.weights", "narrow.weights", "text.weights"]


def test_a_damaged_tower_is_compiled_again_after_its_graph_was_dropped(downloaded, fake_hub, tmp_path):
    expected = start("org/model", tmp_path)
    fake_hub.repositories.clear()
    (weights,) = downloaded.folder.glob("text-onnxruntime-*/weights")
    whole = weights.read_bytes()
    flip(weights)
    assert start("org/model", tmp_path) == expected
    assert (weights.read_bytes(), weights_in(downloaded)) == (whole, [])


def test_damage_to_a_download_s_token_table_is_named_and_repaired(downloaded, tmp_path):
    expected, link = start("org/model", tmp_path), downloaded.folder / "tokens.safetensors"
    place = json.loads((downloaded.folder / "token-place.json").read_text())
    flip(link, place["offset"] + downloaded.spec.text.pad_id * place["shape"][1] * 4)
    feed = Feed(downloaded.folder, downloaded.spec.text, {"embeddings": ["batch", 64, 64]})
    assert f"{link} is damaged: delete it" in refusal(feed, downloaded.reference("text").inputs)
    link.unlink()
    assert start("org/model", tmp_path) == expected
    link.resolve().unlink()
    assert start("org/model", tmp_path) == expected


@pytest.mark.parametrize("writable", [True, False])
def test_a_cache_from_the_first_release_needs_no_download(
    writable, downloaded, fake_hub, read_only, tiny_siglip2, tmp_path
):
    shutil.rmtree(downloaded.folder)
    load_model(str(tiny_siglip2), tmp_path / "local")  # whose token table is a copy, as all were
    (tmp_path / "local/v1/models" / downloaded.folder.name).rename(downloaded.folder)
    for name in ("checksums", "source", "token-checksums.npy", "tokenizer.pieces", "tokenizer.added"):
        (downloaded.folder / name).unlink()
    sizes = {
        path.name: path.stat().st_size for path in downloaded.folder.iterdir() if path.name != "manifest.json"
    }
    (downloaded.folder / "manifest.json").write_text(json.dumps(sizes))
    (record,) = (tmp_path / "v1/names").iterdir()
    record.write_text(json.dumps(downloaded.folder.name))
    assert '"clean": "siglip"' in (downloaded.folder / "spec.json").read_text()
    fake_hub.repositories.clear()
    if writable:
        flip(downloaded.folder / "tokens.npy", 128 + 3, 64)
    else:
        read_only(downloaded.folder)

    model = load_model("org/model", tmp_path)
    assert model == downloaded
    assert (model.folder / "tokens.npy").exists() != writable
    assert_agree(vectors(model)[1:], [reference_text_vectors(tiny_siglip2, TEXTS)])


def test_a_model_outlives_its_checkpoint_or_says_why_not(tiny_siglip2, tiny_siglip, tmp_path):
    folder = shutil.copytree(tiny_siglip2, tmp_path / "checkpoint")
    model = pickle.loads(pickle.dumps(load_model(str(folder), tmp_path / "cache")))
    expected = vectors(model, "torch:cpu")
    shutil.copytree(tiny_siglip, folder, dirs_exist_ok=True)
    assert load_model(str(folder), tmp_path / "cache").spec.fingerprint != model.spec.fingerprint

    assert_agree(vectors(model), expected)
    assert_agree(vectors(model, precision="int8"), expected, least=0.99)
    assert f"{folder} has changed" in refusal(vectors, model, "torch:cpu")
    flip(model.folder / "text.weights")
    assert f"{folder} has changed" in refusal(model.graph, "text")

    shutil.copytree(tiny_siglip2, folder, dirs_exist_ok=True)
    assert_agree(vectors(model), expected)


def test_a_torch_tower_keeps_its_weights_when_their_file_is_overwritten(tiny_siglip2, tmp_path):
    import torch

    folder = shutil.copytree(tiny_siglip2, tmp_path / "checkpoint")
    tower, ids = library_of(folder).load_tower(folder, "text"), torch.arange(64)[None]
    expected = tower(ids)
    np.memmap(folder / "model.safetensors", mode="r+")[:] = 0
    assert torch.equal(tower(ids), expected)


@pytest.mark.parametrize("backend", ["onnxruntime:cuda:0", "onnxruntime:tensorrt:0", "onnxruntime:coreml"])
def test_a_provider_that_reads_its_graph_at_every_start_keeps_a_copy(
    backend, downloaded, monkeypatch, caplog
):
    runtime = load_runtime("onnxruntime")
    monkeypatch.setattr(runtime, "check", lambda _: ("fp32",))
    monkeypatch.setattr(runtime, "_providers", lambda *_: runtime._CPU)
    caplog.set_level("INFO")
    for _ in range(2):
        Encoder.open(
            downloaded, Choice(parse_backend(backend), {"text": "fp32"}), threads=1, towers=("text",)
        )
        assert not (downloaded.folder / "text.weights").exists()
    assert "Building" not in caplog.text
