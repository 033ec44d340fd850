"""The int8 and fp16 rewrites, on graphs that twinlens did not build as well as on its own."""

import numpy as np
import pytest

from twinlens.backends.machine import needs_narrow_int8
from twinlens.model import fp16, int8, load_model
from twinlens.model.feed import Feed
from twinlens.model.graph import Graph, port
from twinlens.model.spec import TOWERS


def run(path, inputs):
    import onnxruntime

    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, inputs)[0]


def cosines(a, b):
    return (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)


def int8_weights(path):
    weights = Graph.load(path, "").weights.values()
    return [array.astype(int) for array in weights if array.dtype == np.int8 and array.ndim == 2]


@pytest.fixture(scope="module", params=[14, 17, 23])
def exported(request, tmp_path_factory):
    """torch's own blocks, sequence first, as open_clip has them. Opset 14 spells its norms out."""
    import torch

    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(64, 2, 128, 0, "gelu", norm_first=True)
    module = torch.nn.TransformerEncoder(layer, 2, torch.nn.LayerNorm(64), enable_nested_tensor=False).eval()
    for weight in module.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    x, path = torch.randn(10, 3, 64), tmp_path_factory.mktemp("exported") / "tower.onnx"
    opset = request.param
    torch.onnx.export(module, (x,), path, input_names=["x"], opset_version=opset, dynamo=opset > 20)
    return path, x.numpy(), module(x).detach().numpy()


def test_all_but_one_layer_of_an_exported_transformer_become_int8(exported, tmp_path):
    path, x, expected = exported
    graph = Graph.load(path, "int8")
    int8.quantize(graph, narrow=needs_narrow_int8())
    graph.save(tmp_path / "int8.onnx")
    assert sum(w.size for w in int8_weights(tmp_path / "int8.onnx")) == 7 * 64 * 64 + 4 * 64 * 128
    assert cosines(run(tmp_path / "int8.onnx", {"x": x}), expected).min() > 0.999


def test_an_exported_transformer_becomes_fp16(exported, tmp_path):
    path, x, expected = exported
    graph = Graph.load(path, "fp16")
    fp16.halve(graph)
    graph.save(tmp_path / "fp16.onnx")
    assert cosines(run(tmp_path / "fp16.onnx", {"x": x}), expected).min() > 0.9999


@pytest.mark.parametrize("tower", TOWERS)
@pytest.mark.parametrize("family", ["tiny_siglip2", "tiny_clip"])
def test_a_tower_in_fp16_takes_and_gives_the_same_types(family, tower, cache_dir, request):
    model = load_model(str(request.getfixturevalue(family)), cache_dir)
    path, (inputs, expected) = model.graph(tower, "fp16"), model.reference(tower)
    graph = Graph.load(path, "")
    assert np.dtype(np.float32) not in {array.dtype for array in graph.weights.values()}
    feed = Feed(model.folder, model.spec.text, {value.name: ["batch", 0] for value in graph.inputs})
    vectors = run(path, feed(inputs))
    assert vectors.dtype == np.float32
    assert cosines(vectors, expected).min() > 0.9999


def test_narrow_weights_cannot_overflow_a_sum_of_two_products(tiny_clip, cache_dir):
    def largest_sum(narrow):
        path = load_model(str(tiny_clip), cache_dir).graph("image", "int8", narrow=narrow)
        return 255 * max(np.abs(w[0::2] + w[1::2]).max() for w in int8_weights(path))

    assert largest_sum(narrow=True) < 2**15 < largest_sum(narrow=False)


def test_an_outlying_channel_and_a_blank_token_survive(tmp_path):
    rng = np.random.default_rng(0)
    scale, weights = np.ones(64, np.float32), rng.normal(size=(64, 64))
    scale[5], weights[5] = 300, weights[5] / 300
    graph = Graph([port("x", np.float32, 1, 8, 64)], [port("y", np.float32, 1, 8, 64)])
    x = graph.op("MatMul", graph.op("LayerNormalization", "x", scale, rng.normal(size=64)), weights)
    graph.op("LayerNormalization", x, np.ones(64), out="y")
    graph.save(tmp_path / "exact.onnx")
    int8.quantize(graph, narrow=True)
    graph.save(tmp_path / "int8.onnx")

    x = rng.normal(size=(1, 8, 64)).astype(np.float32)
    x[0, 0] = 0
    assert cosines(*(run(tmp_path / f"{name}.onnx", {"x": x}) for name in ("exact", "int8"))).min() > 0.99
