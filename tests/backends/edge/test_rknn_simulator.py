"""Rockchip's real toolkit: export, and the whole back end with its simulator as the NPU."""

import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.backends.contract import check_backend
from tests.fixtures.checkpoints import reference_text_vectors
from twinlens.backends import Placement, parse_backend, rknn
from twinlens.backends.rknn.export import export_rknn
from twinlens.backends.rknn.inputs import CUSTOM_STRING
from twinlens.inference.encoder import Choice, Encoder
from twinlens.inputs.texts import TextPreprocessor
from twinlens.model import Model
from twinlens.model.graph import Graph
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


def test_export_names_an_operator_that_is_too_new(clip, rknn_python, tmp_path, monkeypatch):
    graph = Graph.load(clip.graph("image"), prefix="test")
    graph.opsets[""] = 23
    next(node for node in graph.nodes if node.op_type == "LayerNormalization").op_type = "RMSNormalization"
    graph.save(tmp_path / "image.onnx")
    monkeypatch.setattr(Model, "graph", lambda *_: tmp_path / "image.onnx")
    with pytest.raises(ServiceError, match="cannot compile the RMSNormalization operator"):
        export_rknn(clip, "rk3588", tmp_path, python=rknn_python)
