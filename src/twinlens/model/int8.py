"""Rewrites a transformer's linear layers to int8, with no calibration data. See docs/precision.md."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from twinlens.model.graph import Graph, attribute

Array = NDArray[Any]

BLOCK = 32
# Doc strings of a MatMul: its input is already balanced and rotated; it is to stay as it is.
SPREAD, EXACT = "spread", "exact"
_NORMS = ("LayerNormalization", "RMSNormalization", "ReduceMean")


def rotation(size: int) -> Array:
    """A Hadamard matrix with fixed random signs: orthogonal, and it spreads any one channel over all."""
    matrix: Array = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.kron(matrix, [[1, 1], [1, -1]])
    signs = np.random.default_rng(0).choice([-1, 1], (size, 1))
    return (matrix * signs / np.sqrt(size)).astype(np.float32)


def rotate(rows: Array) -> Array:
    """Rotate the last axis, a block at a time."""
    return (rows.reshape(-1, BLOCK) @ rotation(BLOCK)).reshape(rows.shape)


def rotate_inputs(weights: Array) -> Array:
    """The [in, out] weights that give the same result from inputs that `rotate` has turned."""
    blocks = weights.reshape(-1, BLOCK, weights.shape[1])
    return np.einsum("ij,bio->bjo", rotation(BLOCK), blocks, optimize=True).reshape(weights.shape)


def balance(weights: Array) -> Array:
    """A gain for each input channel, which shares the rounding error between inputs and weights."""
    return np.sqrt(np.sqrt(np.square(weights).mean(axis=1)) + 1e-6)


@dataclass(frozen=True)
class _Linear:
    weights: Array  # [in, out]
    bias: Array
    output: str
    spread: bool


def quantize(graph: Graph, *, narrow: bool = False) -> None:
    """Rewrite, in place, the linear layers between the graph's first norm and its last.

    Processors without VNNI add each two products in 16 bits. `narrow` weights cannot overflow that sum.
    """
    if graph.opsets[""] < 13:
        raise ValueError("the graph's opset is older than 13")
    ranks, layers = graph.ranks(), _find_linears(graph)
    if not layers:
        raise ValueError("the graph has no transformer layers")
    nodes, graph.nodes = graph.nodes, []
    replaced = {layer.output for group in layers.values() for layer in group}
    for node in nodes:
        if node.output[0] not in replaced:
            graph.nodes.append(node)
        for value in node.output:
            if value in layers:
                _emit(graph, value, node, layers[value], ranks.get(value), narrow)


def _find_linears(graph: Graph) -> dict[str, list[_Linear]]:
    """The layers, by the value that they read. Those that share one, like Q, K and V, will run as one."""
    readers, before_norm = defaultdict(list), set[str]()
    for node in reversed(graph.nodes):
        for name in node.input:
            readers[name].append(node)
        if node.op_type in _NORMS or before_norm.intersection(node.output):
            before_norm.update(node.input)

    after_norm, layers = _downstream(graph, _NORMS), defaultdict(list)
    for node in graph.nodes:
        inside = node.input and node.input[0] in after_norm and node.output[0] in before_norm
        if (
            inside
            and node.doc_string != EXACT
            and (layer := _as_linear(graph, node, readers[node.output[0]]))
        ):
            layers[node.input[0]].append(layer)

    # The first attention's output layer is under 1% of the work, and can cause a third of the error.
    after_attention = _downstream(graph, ("Softmax", "Attention"))
    layers.pop(next((value for value in layers if value in after_attention), ""), None)
    return layers


def _downstream(graph: Graph, kinds: tuple[str, ...]) -> set[str]:
    """The values that depend on a node of one of these kinds."""
    values: set[str] = set()
    for node in graph.nodes:
        if node.op_type in kinds or values.intersection(node.input):
            values.update(node.output)
    return values


def _as_linear(graph: Graph, node: onnx.NodeProto, readers: list[onnx.NodeProto]) -> _Linear | None:
    if node.op_type not in ("MatMul", "Gemm") or any(name not in graph.weights for name in node.input[1:]):
        return None
    weights, *biases = (graph.weights[name] for name in node.input[1:])
    if attribute(node, "transB", 0):
        weights = weights.T
    plain = [
        attribute(node, name, usual) == usual for name, usual in (("alpha", 1), ("beta", 1), ("transA", 0))
    ]
    if not all(plain) or weights.dtype != np.float32 or weights.ndim != 2:
        return None
    if len(weights) % BLOCK or weights.shape[1] < BLOCK or any(bias.ndim > 1 for bias in biases):
        return None

    output, width = node.output[0], weights.shape[1]
    if len(readers) == 1 and readers[0].op_type == "Add":
        addends = [graph.weights[name] for name in readers[0].input if name in graph.weights]
        if addends and addends[0].shape == (width,):
            output, biases = readers[0].output[0], biases + addends
    return _Linear(weights, sum(biases, np.zeros(width, np.float32)), output, node.doc_string == SPREAD)


def _emit(
    g: Graph, x: str, source: onnx.NodeProto, layers: list[_Linear], rank: int | None, narrow: bool
) -> None:
    weights = np.concatenate([layer.weights for layer in layers], axis=1)
    bias = np.concatenate([layer.bias for layer in layers])

    if not all(layer.spread for layer in layers):
        gain = balance(weights)
        if _is_plain_norm(g, source):
            # The norm's bias is the same for every token, so it need not take up any of the 8 bits.
            scale, *centre = (g.weights[name] for name in source.input[1:])
            bias += sum(centre, np.zeros_like(gain)) @ weights
            epsilon = attribute(source, "epsilon", 1e-5)
            y = g.op(
                "LayerNormalization", source.input[0], scale * gain, np.zeros_like(gain), epsilon=epsilon
            )
        else:
            y = g.op("Mul", x, gain)
        # Runtimes optimise better around shapes that are constants.
        blocks, whole = ([0, -1, BLOCK], [0, -1, len(gain)]) if rank == 3 else ([-1, BLOCK], g.op("Shape", y))
        x = g.op("Reshape", g.op("MatMul", g.op("Reshape", y, blocks), rotation(BLOCK)), whole)
        weights = rotate_inputs(weights / gain[:, None])

    # Each token is scaled by its own peak, so no item depends on its batch and one fixed step fits all.
    peak = g.op("Max", _reduce(g, "ReduceMax", x), g.op("Neg", _reduce(g, "ReduceMin", x)), 1e-6)
    step, zero = np.float32(1 / 127), np.uint8(128)
    x = g.op("DequantizeLinear", g.op("QuantizeLinear", g.op("Div", x, peak), step, zero), step, zero)
    y = g.op("Mul", g.op("MatMul", x, _quantized_weights(g, weights, narrow)), peak)

    if len(layers) == 1:
        g.op("Add", y, bias, out=layers[0].output)
    else:
        inputs = [g.op("Add", y, bias), g.constant([len(layer.bias) for layer in layers])]
        outputs = [layer.output for layer in layers]
        g.nodes.append(onnx.helper.make_node("Split", inputs, outputs, g.name("Split"), axis=-1))


def _is_plain_norm(graph: Graph, node: onnx.NodeProto) -> bool:
    return node.op_type == "LayerNormalization" and all(
        name in graph.weights and graph.weights[name].ndim == 1 for name in node.input[1:]
    )


def _reduce(g: Graph, kind: str, x: str) -> str:
    return g.op(kind, x, [-1]) if g.opsets[""] >= 18 else g.op(kind, x, axes=[-1])


def _quantized_weights(g: Graph, weights: Array, narrow: bool) -> str:
    peaks = np.abs(weights).max(axis=0)
    if narrow:
        peaks = np.maximum(peaks, np.abs(weights[0::2] + weights[1::2]).max(axis=0))
    steps = np.maximum(peaks, 1e-20) / 127
    levels = np.round(weights / steps).astype(np.int8)
    return g.op("DequantizeLinear", levels, steps, np.zeros(len(steps), np.int8), axis=1)
