"""Rewrites a graph to half precision, for runtimes that do not narrow one themselves."""

import numpy as np
from onnx import TensorProto, numpy_helper

from twinlens.model.graph import Graph

_LARGEST = float(np.finfo(np.float16).max)


def halve(graph: Graph) -> None:
    """Rewrite in place. Inputs and outputs stay fp32, and norms still sum in fp32."""
    for name, array in graph.weights.items():
        if array.dtype == np.float32:
            graph.weights[name] = np.asarray(array.clip(-_LARGEST, _LARGEST), np.float16)

    nodes, graph.nodes = graph.nodes, []
    floats = [value.name for value in graph.inputs if value.type.tensor_type.elem_type == TensorProto.FLOAT]
    halves = {name: graph.op("Cast", name, to=TensorProto.FLOAT16) for name in floats}
    halves |= {value.name: graph.name("output") for value in graph.outputs}
    for node in nodes:
        node.input[:] = [halves.get(name, name) for name in node.input]
        node.output[:] = [halves.get(name, name) for name in node.output]
        for attribute in node.attribute:
            if attribute.name == "to" and attribute.i == TensorProto.FLOAT:
                attribute.i = TensorProto.FLOAT16
            elif attribute.t.data_type == TensorProto.FLOAT:
                value = numpy_helper.to_array(attribute.t).clip(-_LARGEST, _LARGEST)
                attribute.t.CopyFrom(numpy_helper.from_array(np.asarray(value, np.float16)))
    graph.nodes += nodes
    for output in graph.outputs:
        graph.op("Cast", halves[output.name], to=TensorProto.FLOAT, out=output.name)
