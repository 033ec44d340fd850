"""Writes TensorFlow Lite networks without TensorFlow."""

import json

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from safetensors.numpy import load_file


class Writer:
    """A value is the index of its tensor."""

    def __init__(self, floats="float32", weights=None):
        self.floats, self.weights = floats, weights or floats
        self.graph = schema.SubGraphT(tensors=[], operators=[], inputs=[], outputs=[])
        self.model = schema.ModelT(
            version=3, operatorCodes=[], subgraphs=[self.graph], buffers=[schema.BufferT()]
        )

    def tensor(self, shape, name=None, dtype=None, data=None):
        index = len(self.graph.tensors)
        self.model.buffers.append(schema.BufferT(data=data))
        self.graph.tensors.append(
            schema.TensorT(
                shape=list(shape),
                type=getattr(schema.TensorType, (dtype or self.floats).upper()),
                buffer=len(self.model.buffers) - 1,
                name=name or f"value{index}",
            )
        )
        return index

    def input(self, name, shape, dtype=None):
        self.graph.inputs.append(self.tensor(shape, name, dtype))
        return self.graph.inputs[-1]

    def constant(self, value):
        array = np.atleast_1d(value)
        array = array.astype(self.weights if array.dtype.kind == "f" else np.int32)
        x = self.tensor(array.shape, dtype=array.dtype.name, data=np.frombuffer(array.tobytes(), np.uint8))
        return x if array.dtype.name in (self.floats, "int32") else self.op("DEQUANTIZE", [x], array.shape)

    def shape(self, x):
        return self.graph.tensors[x].shape

    def op(self, kind, inputs, shape, options=None, dtype=None, **settings):
        code = getattr(schema.BuiltinOperator, kind)
        self.model.operatorCodes.append(
            schema.OperatorCodeT(deprecatedBuiltinCode=min(code, 127), builtinCode=code)
        )
        operator = schema.OperatorT(
            opcodeIndex=len(self.model.operatorCodes) - 1,
            inputs=[x if isinstance(x, int) else self.constant(x) for x in inputs],
            outputs=[self.tensor(shape, dtype=dtype)],
        )
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(schema, f"{options}OptionsT")(**settings)
        self.graph.operators.append(operator)
        return operator.outputs[0]

    def binary(self, kind, x, y):
        return self.op(kind.upper(), [x, y], self.shape(x), kind)

    def reshape(self, x, *shape):
        return self.op("RESHAPE", [x, shape], shape, "Reshape", newShape=list(shape))

    def transpose(self, x, *order):
        return self.op("TRANSPOSE", [x, order], [self.shape(x)[axis] for axis in order], "Transpose")

    def matmul(self, x, y):
        return self.op("BATCH_MATMUL", [x, y], [*self.shape(x)[:-1], self.shape(y)[-1]], "BatchMatMul")

    def linear(self, x, weight, bias=None):
        *items, width = self.shape(x)
        rows = int(np.prod(items))
        inputs = [self.reshape(x, rows, width), weight, np.zeros(len(weight)) if bias is None else bias]
        y = self.op("FULLY_CONNECTED", inputs, [rows, len(weight)], "FullyConnected")
        return self.reshape(y, *items, len(weight))

    def mean(self, x):
        *items, _ = self.shape(x)
        return self.op("MEAN", [x, [len(items)]], [*items, 1], "Reducer", keepDims=True)

    def norm(self, x, scale, bias):
        x = self.binary("Sub", x, self.mean(x))
        variance = self.binary("Add", self.mean(self.binary("Mul", x, x)), 1e-5)
        x = self.binary("Mul", x, self.op("RSQRT", [variance], self.shape(variance)))
        return self.binary("Add", self.binary("Mul", x, scale), bias)

    def save(self, path, **outputs):
        for name, index in outputs.items():
            self.graph.tensors[index].name = name
            self.graph.outputs.append(index)
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), file_identifier=b"TFL3")
        path.write_bytes(builder.Output())
        return path


def write_vit(checkpoint, path, *, batch=1, nchw=False, **types):
    """The image tower of a transformers CLIP checkpoint, taking normalised floats."""
    config = json.loads((checkpoint / "config.json").read_text())["vision_config"]
    weights = {
        k.removeprefix("vision_model."): v for k, v in load_file(checkpoint / "model.safetensors").items()
    }
    size, patch, width = config["image_size"], config["patch_size"], config["hidden_size"]
    grid, heads = size // patch, config["num_attention_heads"]
    tokens, w = grid * grid + 1, Writer(**types)

    def layer(name):
        return weights[f"{name}.weight"], weights[f"{name}.bias"]

    def by_head(x, name, *order):
        return w.transpose(w.reshape(w.linear(x, *layer(name)), batch, tokens, heads, width // heads), *order)

    if nchw:
        x = w.transpose(w.input("image", [batch, 3, size, size]), 0, 2, 3, 1)
    else:
        x = w.input("image", [batch, size, size, 3])
    kernel = weights["embeddings.patch_embedding.weight"].transpose(0, 2, 3, 1)
    strides = {"strideW": patch, "strideH": patch, "padding": schema.Padding.VALID}
    x = w.op("CONV_2D", [x, kernel, np.zeros(width)], [batch, grid, grid, width], "Conv2D", **strides)
    x = w.reshape(x, batch, tokens - 1, width)
    x = w.op("PAD", [x, [[0, 0], [1, 0], [0, 0]]], [batch, tokens, width], "Pad")
    positions = weights["embeddings.position_embedding.weight"].copy()
    positions[0] += weights["embeddings.class_embedding"]
    x = w.norm(w.binary("Add", x, positions), *layer("pre_layrnorm"))

    for index in range(config["num_hidden_layers"]):
        block = f"encoder.layers.{index}"
        y, attention = w.norm(x, *layer(f"{block}.layer_norm1")), f"{block}.self_attn"
        scores = w.matmul(
            by_head(y, f"{attention}.q_proj", 0, 2, 1, 3), by_head(y, f"{attention}.k_proj", 0, 2, 3, 1)
        )
        scores = w.op("SOFTMAX", [scores], w.shape(scores), "Softmax", beta=(width // heads) ** -0.5)
        y = w.transpose(w.matmul(scores, by_head(y, f"{attention}.v_proj", 0, 2, 1, 3)), 0, 2, 1, 3)
        x = w.binary("Add", x, w.linear(w.reshape(y, batch, tokens, width), *layer(f"{attention}.out_proj")))
        y = w.linear(w.norm(x, *layer(f"{block}.layer_norm2")), *layer(f"{block}.mlp.fc1"))
        y = w.binary("Mul", y, w.op("LOGISTIC", [w.binary("Mul", y, 1.702)], w.shape(y)))
        x = w.binary("Add", x, w.linear(y, *layer(f"{block}.mlp.fc2")))

    x = w.op("SLICE", [x, [0, 0, 0], [batch, 1, width]], [batch, 1, width], "Slice")
    x = w.norm(w.reshape(x, batch, width), *layer("post_layernorm"))
    return w.save(path, vectors=w.linear(x, weights["visual_projection.weight"]))
