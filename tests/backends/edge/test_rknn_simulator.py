"""Rockchip's real toolkit: export, and the whole back end with its simulator as the NPU."""

import re
import shutil
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.backends.contract import check_backend
from tests.backends.edge.simulator import simulator
from tests.fixtures.checkpoints import reference_text_vectors
from twinlens.backends import Placement, parse_backend, rknn, socs
from twinlens.backends.rknn.export import export_rknn
from twinlens.backends.rknn.inputs import CUSTOM_STRING
from twinlens.inference.encoder import Choice, Encoder
from twinlens.inference.selection import choose
from twinlens.inputs.texts import TextPreprocessor
from twinlens.model import Model
from twinlens.model.graph import Graph, port
from twinlens.model.spec import TOWERS
from twinlens.wire.errors import Code, ServiceError

pytestmark = pytest.mark.vendor


@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_export_writes_immichs_layout(exported, name):
    folder, cosines = exported[name]
    files = [folder / tower / "rknpu/rk3588/model.rknn" for tower in ("textual", "visual")]
    assert sorted(path for path in folder.rglob("*") if path.is_file()) == sorted(cosines) == files
    assert min(cosines.values()) > 0.9999
    for file in files:
        assert file.read_bytes().startswith(b"RKNN")
        assert CUSTOM_STRING.encode() in file.read_bytes()


@pytest.mark.parametrize("tower", TOWERS)
@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_contract(request, npu, simulated, exported, name, tower):
    model, npu.binaries = request.getfixturevalue(name), simulated
    placement = Placement(parse_backend("rknn:rk3588"), "fp16", 1, {"rknn.folder": str(exported[name][0])})
    check_backend(rknn.open_backend(model, tower, placement), model, tower)


def test_encoder_agrees_with_transformers(npu, simulated, exported, clip, tiny_clip):
    npu.binaries = simulated
    choice = Choice(parse_backend("rknn:rk3588"), dict.fromkeys(TOWERS, "fp16"))
    texts = ["a red car", "a", "the dog " * 60]
    tokenizer = TextPreprocessor(clip.spec.text, clip.tokenizer_path)
    with closing(Encoder.open(replace(clip, source=exported["clip"][0]), choice, threads=1)) as encoder:
        assert (encoder.description, encoder.concurrency) == ("rknn:rk3588 fp16", 3)
        vectors = encoder.encode("text", np.stack([tokenizer.tokenize(text).ids for text in texts]))
    assert np.vecdot(vectors, reference_text_vectors(tiny_clip, texts)).min() > 0.9999


def test_auto_takes_the_npu_for_each_tower_that_has_a_file(npu, simulated, exported, clip, tmp_path):
    socs.DEVICE_TREE.write_bytes(b"radxa,rock-5b\0rockchip,rk3588\0")
    model = replace(
        clip, source=tmp_path / "source", folder=shutil.copytree(clip.folder, tmp_path / "folder")
    )

    def add_and_open(tower):
        name = rknn.binary_name(tower, "rk3588")
        npu.install(model.source / name, simulated[exported["clip"][0] / name])
        choice = choose(model, threads=1)
        assert choose(model, threads=1) == choice
        with closing(Encoder.open(model, choice, threads=1)) as encoder:
            return encoder.description, choice.passed_over

    description, (line,) = add_and_open("image")
    assert re.fullmatch(r"rknn:rk3588 fp16 for images, \w+:cpu \w+ for texts", description, re.IGNORECASE)
    assert "has no textual/rknpu/rk3588/model.rknn" in line
    assert add_and_open("text") == ("rknn:rk3588 fp16", ())
    assert choose(model, "cpu", threads=1).backend.shares_processor


@pytest.mark.parametrize(
    ("soc", "python", "message"),
    [
        ("rk3399", sys.executable, "no SoC 'rk3399': choose from rk3562"),
        ("rk3566", sys.executable, "did not compile the image tower: No module named 'rknn'"),
        ("rk3566", "no-such-python", "No such file or directory.*no-such-python"),
    ],
)
def test_a_failed_export_is_one_line_and_leaves_no_file(clip, tmp_path, soc, python, message):
    with pytest.raises(ServiceError, match=message) as raised:
        export_rknn(clip, soc, tmp_path, python=Path(python))
    assert raised.value.code == Code.SETUP
    assert "\n" not in raised.value.message
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_export_refuses_a_binary_that_disagrees_with_the_model(
    clip, siglip, rknn_python, tmp_path, monkeypatch
):
    other = siglip.reference("image")
    monkeypatch.setattr(Model, "reference", lambda *_: other)
    with pytest.raises(ServiceError, match="gives other vectors than the model"):
        export_rknn(clip, "rk3566", tmp_path, python=rknn_python, towers=["image"])
    assert not list(tmp_path.rglob("*.rknn"))


def test_attention_with_a_constant_query_compiles(rknn_python, tmp_path):
    """As in the pooling of SigLIP's image tower, where the toolkit's attention fusion crashes."""
    random = np.random.default_rng(0)
    query, x = random.normal(size=(1, 4, 1, 64)), random.normal(size=(1, 16, 256)).astype(np.float32)
    g = Graph([port("x", np.float32, 1, 16, 256)], [port("y", np.float32, 1, 1, 256)], opsets={"": 19})
    keys = g.op("Transpose", g.op("Reshape", g.op("Relu", "x"), [1, 16, 4, 64]), perm=[0, 2, 3, 1])
    values = g.op("Transpose", g.op("Reshape", g.op("Neg", "x"), [1, 16, 4, 64]), perm=[0, 2, 1, 3])
    pooled = g.op("MatMul", g.op("Softmax", g.op("MatMul", query / 8, keys), axis=-1), values)
    g.op("Reshape", g.op("Transpose", pooled, perm=[0, 2, 1, 3]), [1, 1, 256], out="y")
    g.save(tmp_path / "pool.onnx")

    heads = x.reshape(1, 16, 4, 64).transpose(0, 2, 1, 3)
    weights = np.exp(query / 8 @ heads.clip(0).swapaxes(2, 3))
    with simulator(rknn_python, tmp_path) as load:
        found = load(tmp_path / "pool.onnx")(x)
    np.testing.assert_allclose(
        found.ravel(), np.ravel(weights / weights.sum(-1, keepdims=True) @ -heads), atol=0.01
    )


def test_export_names_an_operator_that_is_too_new(clip, rknn_python, tmp_path, monkeypatch):
    graph = Graph.load(clip.graph("image"), prefix="test")
    graph.opsets[""] = 23
    next(node for node in graph.nodes if node.op_type == "LayerNormalization").op_type = "RMSNormalization"
    graph.save(tmp_path / "image.onnx")
    monkeypatch.setattr(Model, "graph", lambda *_: tmp_path / "image.onnx")
    with pytest.raises(ServiceError, match="cannot compile the RMSNormalization operator"):
        export_rknn(clip, "rk3588", tmp_path, python=rknn_python)
