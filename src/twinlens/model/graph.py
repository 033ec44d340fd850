"""An ONNX graph held as nodes and NumPy weights, which is easy to rewrite and has no 2 GB limit."""

import mmap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike, NDArray
from onnx import external_data_helper, helper, numpy_helper

OPSET = 20
# Anything smaller may be a shape, which shape inference must find in the graph itself.
_INLINE_BYTES = 1024


def port(name: str, dtype: DTypeLike, *shape: int | str) -> onnx.ValueInfoProto:
    """Declare an input or output. A named dimension is free."""
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def dimensions(value: onnx.ValueInfoProto) -> list[int | str]:
    return [dim.dim_value or dim.dim_param for dim in value.type.tensor_type.shape.dim]


def attribute(node: onnx.NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def with_branches(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Also the nodes inside each If, which exporters write. They read values of the graph around them."""
    for node in nodes:
        yield node
        for branch in node.attribute:
            yield from with_branches(branch.g.node)


@dataclass
class Graph:
    inputs: list[onnx.ValueInfoProto] = field(default_factory=list)
    outputs: list[onnx.ValueInfoProto] = field(default_factory=list)
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    weights: dict[str, NDArray[Any]] = field(default_factory=dict)
    opsets: dict[str, int] = field(default_factory=lambda: {"": OPSET})
    # Starts each new name. Every pass that adds to a graph sets its own.
    prefix: str = "tower"
    _names: int = 0

    @classmethod
    def load(cls, path: Path, prefix: str) -> "Graph":
        model = onnx.load(path, load_external_data=False)
        weights = {tensor.name: _read(tensor, path.parent) for tensor in model.graph.initializer}
        nodes = []
        for node in model.graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                weights[node.output[0]] = _read(node.attribute[0].t, path.parent)
            elif node.op_type == "Identity" and node.input[0] in weights:
                weights[node.output[0]] = weights[node.input[0]]
            else:
                nodes.append(node)
        inputs = [value for value in model.graph.input if value.name not in weights]
        opsets = {opset.domain: opset.version for opset in model.opset_import}
        return cls(inputs, list(model.graph.output), nodes, weights, opsets, prefix)

    def op(self, kind: str, *inputs: str | ArrayLike, out: str = "", **attributes: Any) -> str:
        """Append a node and name its output. An input that is not a name becomes a weight."""
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        out = out or self.name(kind)
        self.nodes.append(helper.make_node(kind, names, [out], self.name("node"), **attributes))
        return out

    def constant(self, value: ArrayLike) -> str:
        array, name = np.asarray(value), self.name("weight")
        self.weights[name] = array.astype(np.float32) if array.dtype == np.float64 else array
        return name

    def name(self, kind: str) -> str:
        self._names += 1
        return f"{self.prefix}/{kind}_{self._names}"

    def ranks(self) -> dict[str, int]:
        """The number of dimensions of each value, where ONNX can infer it."""
        small = {name: array for name, array in self.weights.items() if array.nbytes < _INLINE_BYTES}
        large = [port(name, a.dtype, *a.shape) for name, a in self.weights.items() if name not in small]
        model = self._model(self.inputs + large, [numpy_helper.from_array(a, n) for n, a in small.items()])
        values = onnx.shape_inference.infer_shapes(model, data_prop=True).graph.value_info
        return {value.name: len(dimensions(value)) for value in values}

    def save(self, path: Path) -> None:
        """Write what the outputs need. Weights go page-aligned in a file that runtimes can map."""
        needed, kept = {value.name for value in self.outputs}, []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                needed.update(name for each in with_branches([node]) for name in each.input)
                kept.append(node)
        self.nodes = kept[::-1]

        tensors, store = [], path.with_suffix(".weights")
        with store.open("wb") as file:
            for name, array in self.weights.items():
                if name not in needed:
                    continue
                tensor = numpy_helper.from_array(array, name)
                if array.nbytes >= _INLINE_BYTES:
                    offset = file.seek(-file.tell() % mmap.PAGESIZE, 1)
                    length = file.write(tensor.raw_data)
                    tensor = onnx.TensorProto(name=name, data_type=tensor.data_type, dims=array.shape)
                    tensor.data_location = onnx.TensorProto.EXTERNAL
                    for key, value in {"location": store.name, "offset": offset, "length": length}.items():
                        tensor.external_data.add(key=key, value=str(value))
                tensors.append(tensor)
        inputs = [value for value in self.inputs if value.name in needed]
        path.write_bytes(self._model(inputs, tensors).SerializeToString())

    def _model(self, inputs: list[onnx.ValueInfoProto], tensors: list[onnx.TensorProto]) -> onnx.ModelProto:
        graph = helper.make_graph(self.nodes, "tower", inputs, self.outputs, tensors)
        opsets = [helper.make_opsetid(domain, version) for domain, version in self.opsets.items()]
        ir_version = helper.find_min_ir_version_for(opsets, ignore_unknown=True)
        return helper.make_model(graph, opset_imports=opsets, ir_version=ir_version)


def _read(tensor: onnx.TensorProto, folder: Path) -> NDArray[Any]:
    if not external_data_helper.uses_external_data(tensor):
        return numpy_helper.to_array(tensor)
    info = external_data_helper.ExternalDataInfo(tensor)
    if Path(info.location).is_absolute() or ".." in Path(info.location).parts:
        raise ValueError(f"the weight {tensor.name} lies outside the graph's folder")
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return np.asarray(np.memmap(folder / info.location, dtype, "r", info.offset or 0, tuple(tensor.dims)))
