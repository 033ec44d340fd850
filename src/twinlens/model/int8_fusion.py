"""Spares ONNX Runtime two passes over the activations of each int8 layer. OpenVINO needs the plain form."""

import numpy as np
import onnx

from twinlens.model.graph import Graph


def fuse(graph: Graph) -> None:
    """Rewrite, in place, what `int8.quantize` has written. The results differ only in rounding."""
    source = {name: node for node in graph.nodes for name in node.output}
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        is_ours = node.name.startswith("int8/")
        if is_ours and node.op_type == "QuantizeLinear":
            _quantize_by_token(graph, node, source[node.input[0]])
        elif is_ours and node.op_type == "Split":
            _multiply_apart(graph, node, source)
        else:
            graph.nodes.append(node)


def _quantize_by_token(g: Graph, node: onnx.NodeProto, division: onnx.NodeProto) -> None:
    """With a step for each token, in place of dividing each by its peak first."""
    (x, peak), (_, step, zero) = division.input, node.input
    steps, shape = g.op("Mul", g.op("Reshape", peak, [-1]), step), g.op("Shape", x)
    tokens = g.op("Shape", steps)
    rows = g.op("Reshape", x, g.op("Concat", tokens, [-1], axis=0))
    levels = g.op("QuantizeLinear", rows, steps, g.op("Expand", zero, tokens), axis=0)
    g.op("Reshape", levels, shape, out=node.output[0])


def _multiply_apart(g: Graph, split: onnx.NodeProto, source: dict[str, onnx.NodeProto]) -> None:
    """Q, K and V each by itself, since splitting their joint result copies it."""
    scaled, bias = source[split.input[0]].input
    product, peak = source[scaled].input
    x, weights = (source[name].input for name in source[product].input)
    ends = np.cumsum(g.weights[split.input[1]])[:-1]
    parts = (np.split(g.weights[name], ends, axis=-1) for name in (bias, *weights))
    for output, own_bias, *own_weights in zip(split.output, *parts, strict=True):
        y = g.op("MatMul", g.op("DequantizeLinear", *x), g.op("DequantizeLinear", *own_weights, axis=1))
        g.op("Add", g.op("Mul", y, peak), own_bias, out=output)
