"""Gives a tower that another program exported the one input and output that twinlens's graphs have."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

from twinlens.model.graph import Graph, dimensions, port, with_branches
from twinlens.model.spec import ModelSpec, Tower

MASK = "attention_mask"
# Names that the built graphs use for their own inputs and output.
_RESERVED = ("pixels", "ids", "embeddings", "vectors")
_REARRANGING = ("Split", "Slice", "Transpose", "Reshape")


def input_shapes(path: Path) -> dict[str, list[int | str]]:
    graph = onnx.load(path, load_external_data=False).graph
    weights = {tensor.name for tensor in graph.initializer}
    return {value.name: dimensions(value) for value in graph.input if value.name not in weights}


def adapt(path: Path, tower: Tower, spec: ModelSpec) -> Graph:
    graph = Graph.load(path, prefix="adapter")
    _free_reserved_names(graph)
    if graph.opsets[""] >= 13:  # earlier operators take other arguments, and int8 cannot follow anyway
        _fold_weights(graph)
    _widen_tables(graph)
    nodes, graph.nodes = graph.nodes, []
    batch = dimensions(graph.inputs[0])[0]
    batch = batch if isinstance(batch, int) else "batch"
    if tower == "image":
        _take_pixels(graph, spec, batch)
    else:
        _take_ids(graph, spec, batch)
    graph.nodes += nodes
    graph.op("Cast", _vectors(graph.outputs).name, to=TensorProto.FLOAT, out="vectors")
    graph.outputs = [port("vectors", np.float32, batch, spec.dimensions)]
    return graph


def _vectors(outputs: list[onnx.ValueInfoProto]) -> onnx.ValueInfoProto:
    """A tower may also give each token's state."""
    flat = [value for value in outputs if len(outputs) == 1 or len(dimensions(value)) == 2]
    if len(flat) != 1:
        names = ", ".join(value.name for value in outputs)
        raise ValueError(f"a tower needs one output of [batch, dimensions], and this has {names}")
    return flat[0]


def _take_pixels(g: Graph, spec: ModelSpec, batch: int | str) -> None:
    image, theirs = spec.image, g.inputs[0]
    shape, kind = dimensions(theirs), theirs.type.tensor_type.elem_type
    channels_last = shape[-1] == 3
    sides = shape[1:3] if channels_last else shape[2:]
    if len(g.inputs) > 1 or len(shape) != 4 or any(isinstance(s, int) and s != image.size for s in sides):
        raise ValueError(f"its image tower takes {theirs.name} {shape}, not an image of {image.size} pixels")

    x = "pixels"
    if kind != TensorProto.UINT8:  # a graph that takes bytes normalises them itself
        mean, std = 255 * np.array([image.mean, image.std])
        x = g.op("Mul", g.op("Sub", g.op("Cast", x, to=TensorProto.FLOAT), mean), 1 / std)
    if not channels_last:
        x = g.op("Transpose", x, perm=[0, 3, 1, 2])
    g.op("Cast", x, to=kind, out=theirs.name)
    g.inputs = [port("pixels", np.uint8, batch, image.size, image.size, 3)]


def _take_ids(g: Graph, spec: ModelSpec, batch: int | str) -> None:
    length, shapes = spec.text.context_length, {value.name: dimensions(value) for value in g.inputs}
    fit = all(len(s) == 2 and (isinstance(s[1], str) or s[1] == length) for s in shapes.values())
    if not fit or len(shapes.keys() - {MASK}) != 1:
        raise ValueError(f"its text tower takes {shapes}, not {length} token ids and perhaps {MASK}")

    for theirs in g.inputs:
        x = "ids"
        if theirs.name == MASK:
            # Up to the last token that is not padding: CLIP pads with the id that also spells "!".
            is_token = g.op("Not", g.op("Equal", x, np.int32(spec.text.pad_id)))
            left = g.op("MatMul", g.op("Cast", is_token, to=TensorProto.FLOAT), np.tri(length))
            x = g.op("Greater", left, 0.5)
        g.op("Cast", x, to=theirs.type.tensor_type.elem_type, out=theirs.name)
    g.inputs = [port("ids", np.int32, batch, length)]


def _fold_weights(graph: Graph) -> None:
    """torch leaves large weights to be split and turned at run time, which hides their layers from int8."""
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        inputs = {name: graph.weights[name] for name in node.input if name in graph.weights}
        if node.op_type in _REARRANGING and inputs.keys() == set(node.input):
            results: Any = ReferenceEvaluator(node).run(None, inputs)
            graph.weights.update(zip(node.output, results, strict=True))
        else:
            graph.nodes.append(node)


def _widen_tables(graph: Graph) -> None:
    """Immich keeps token embeddings in fp16 and widens the rows. In fp32, the table can leave the graph."""
    widened = {node.input[0] for node in graph.nodes if node.op_type == "Cast"}
    for node in graph.nodes:
        table = graph.weights.get(node.input[0]) if node.op_type == "Gather" else None
        if table is not None and table.dtype == np.float16 and node.output[0] in widened:
            node.input[0] = graph.constant(table.astype(np.float32))


def _free_reserved_names(graph: Graph) -> None:
    renamed = {name: graph.name(name) for name in _RESERVED}
    graph.weights = {renamed.get(name, name): array for name, array in graph.weights.items()}
    for value in (*graph.inputs, *graph.outputs):
        value.name = renamed.get(value.name, value.name)
    for node in with_branches(graph.nodes):
        node.input[:] = [renamed.get(name, name) for name in node.input]
        node.output[:] = [renamed.get(name, name) for name in node.output]
