"""Rewrites a tower's graph into one that Rockchip's toolkit compiles: one item, and opset 19."""

import math
from pathlib import Path

import numpy as np
import onnx

from twinlens.backends.precompiled import Tensor
from twinlens.backends.rknn.inputs import IS_TOKEN
from twinlens.model import Model
from twinlens.model.graph import Graph, attribute, dimensions, port
from twinlens.model.spec import Tower
from twinlens.wire.errors import Code, ServiceError

OPSET = 19


def write_lowered(model: Model, tower: Tower, path: Path) -> list[Tensor]:
    """Return the inputs of the graph as saved, which has only those that something still reads."""
    _lower(model, tower).save(path)
    return [
        Tensor(
            value.name,
            tuple(map(int, dimensions(value))),
            onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type),
        )
        for value in onnx.load(path, load_external_data=False).graph.input
    ]


def _lower(model: Model, tower: Tower) -> Graph:
    graph = Graph.load(model.graph(tower, "fp32"), prefix="rknn")
    nodes, graph.nodes = graph.nodes, []
    length = model.spec.text.context_length
    if tower == "image":
        size = model.spec.image.size
        # The toolkit refuses a uint8 input, though its runtime converts from uint8, and assumes NCHW.
        graph.op("Transpose", "image", perm=[0, 2, 3, 1], out=graph.inputs[0].name)
        graph.inputs = [port("image", np.float32, 1, 3, size, size)]
    else:
        graph.inputs = [
            onnx.helper.make_tensor_value_info(
                value.name, value.type.tensor_type.elem_type, [1, length, *dimensions(value)[2:]]
            )
            for value in graph.inputs
        ]
    graph.outputs = [port(graph.outputs[0].name, np.float32, 1, model.spec.dimensions)]

    ids = {"ids"}
    for node in nodes:
        if node.op_type in ("Cast", "Identity") and node.input[0] in ids:
            ids.add(node.output[0])
        if node.op_type == "Gelu":
            _gelu(graph, node)
        elif node.op_type == "Equal" and node.input[0] in ids and node.input[1] in graph.weights:
            _token_test(graph, node, length)
        elif node.op_type == "GatherND" and attribute(node, "batch_dims", 0) == 1:
            _gather_from_one_item(graph, node)
        elif node.op_type == "LayerNormalization":  # The toolkit does not know this operator's defaults.
            settings = {"axis": attribute(node, "axis", -1), "epsilon": attribute(node, "epsilon", 1e-5)}
            graph.op(node.op_type, *node.input, out=node.output[0], **settings)
        elif node.domain or onnx.defs.has(node.op_type, OPSET):
            graph.nodes.append(node)
        else:
            raise ServiceError(
                Code.SETUP,
                f"RKNN cannot compile the {node.op_type} operator of {model.spec.name}: "
                f"export from the original checkpoint, or from a graph of opset {OPSET} or lower",
            )
    graph.opsets[""] = min(graph.opsets[""], OPSET)
    return graph


def _gelu(g: Graph, node: onnx.NodeProto) -> None:
    """The exact form, which the toolkit fuses. The tanh form is within 0.0005 of it, and overflows fp16."""
    x = node.input[0]
    curve = g.op("Erf", g.op("Div", x, math.sqrt(2)))
    g.op("Mul", g.op("Mul", x, g.op("Add", curve, 1.0)), 0.5, out=node.output[0])


def _token_test(g: Graph, node: onnx.NodeProto, length: int) -> None:
    """Compare token ids on the host: the board has no kernel for it in int32, and fp16 cannot hold them."""
    name = f"{IS_TOKEN}{g.weights[node.input[1]].item()}"
    if all(value.name != name for value in g.inputs):
        g.inputs.append(port(name, np.float32, 1, length))
    g.op("Greater", name, 0.5, out=node.output[0])


def _gather_from_one_item(g: Graph, node: onnx.NodeProto) -> None:
    values, index = node.input
    g.op("Gather", g.op("Squeeze", values, [0]), g.op("Reshape", index, [1]), out=node.output[0])
