"""Builds the two towers from a transformers checkpoint's weights. CLIP and SigLIP differ only in data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from twinlens.model import int8
from twinlens.model.graph import Graph, port
from twinlens.model.spec import ModelSpec

Array = NDArray[Any]
Linear = tuple[Array, Array]  # weights [in, out] and bias [out]

ACTIVATIONS: dict[str, Callable[[Graph, str], str]] = {
    "gelu": lambda g, x: g.op("Gelu", x),
    "gelu_new": lambda g, x: g.op("Gelu", x, approximate="tanh"),
    "gelu_pytorch_tanh": lambda g, x: g.op("Gelu", x, approximate="tanh"),
    "quick_gelu": lambda g, x: g.op("Mul", x, g.op("Sigmoid", g.op("Mul", x, 1.702))),
}


@dataclass(frozen=True)
class Architecture:
    layers: int
    heads: int
    activation: str
    epsilon: float


class TowerBuilder:
    """One tower. Every value between layers is [batch, tokens, width]."""

    def __init__(self, weight: Callable[[str], Array], architecture: Architecture) -> None:
        self._weight = weight
        self._architecture = architecture
        self._graph = Graph()

    def siglip_image(self, spec: ModelSpec) -> Graph:
        bias = self._weight("vision_model.embeddings.patch_embedding.bias")
        positions = self._weight("vision_model.embeddings.position_embedding.weight")
        x = self._graph.op("Add", self._patches(spec), positions + bias)
        x = self._norm(self._blocks(x, "vision_model"), "vision_model.post_layernorm")
        x = self._attention_pool(x, "vision_model.head")
        y = self._mlp(self._norm(x, "vision_model.head.layernorm"), "vision_model.head.mlp")
        return self._finish(self._graph.op("Add", x, y), spec)

    def clip_image(self, spec: ModelSpec) -> Graph:
        g = self._graph
        positions = self._weight("vision_model.embeddings.position_embedding.weight").copy()
        positions[0] += self._weight("vision_model.embeddings.class_embedding")
        x = g.op("Add", g.op("Pad", self._patches(spec), [0, 1, 0, 0, 0, 0]), positions)
        x = self._norm(x, "vision_model.pre_layrnorm")
        x = self._blocks(x, "vision_model", pool=lambda y: g.op("Slice", y, [0], [1], [1]))
        x = self._norm(x, "vision_model.post_layernorm")
        return self._finish(g.op("MatMul", x, self._weight("visual_projection.weight").T), spec)

    def siglip_text(self, spec: ModelSpec) -> Graph:
        g, length = self._graph, spec.text.context_length
        positions = self._weight("text_model.embeddings.position_embedding.weight")
        x = g.op("Add", self._tokens(length), positions)
        x = self._blocks(x, "text_model", pool=lambda y: g.op("Slice", y, [length - 1], [length], [1]))
        x = self._norm(x, "text_model.final_layer_norm")
        return self._finish(self._linear(x, self._layer("text_model.head")), spec)

    def clip_text(self, spec: ModelSpec) -> Graph:
        g, x = self._graph, self._tokens("length")
        length = g.op("Shape", "ids", start=1)
        positions = self._weight("text_model.embeddings.position_embedding.weight")
        x = g.op("Add", x, g.op("Slice", positions, [0], length, [0]))
        causal = np.triu(np.full((spec.text.context_length,) * 2, -1e4, np.float32), 1)
        mask = g.op("Slice", causal, [0, 0], g.op("Concat", length, length, axis=0))
        # The end token is also the padding.
        is_end = g.op("Cast", g.op("Equal", "ids", np.int32(spec.text.pad_id)), to=TensorProto.FLOAT)
        end = g.op("ArgMax", is_end, axis=1)

        def at_end(y: str) -> str:
            return g.op("Unsqueeze", g.op("GatherND", y, end, batch_dims=1), [1])

        end_mask = g.op("Unsqueeze", g.op("Gather", mask, end), [1])
        x = self._blocks(x, "text_model", pool=at_end, masks=(mask, end_mask))
        x = self._norm(x, "text_model.final_layer_norm")
        return self._finish(g.op("MatMul", x, self._weight("text_projection.weight").T), spec)

    def _patches(self, spec: ModelSpec) -> str:
        g, image = self._graph, spec.image
        g.inputs.append(port("pixels", np.uint8, "batch", image.size, image.size, 3))
        kernel = self._weight("vision_model.embeddings.patch_embedding.weight")
        width, _, patch, _ = kernel.shape
        grid, x = image.size // patch, g.op("Cast", "pixels", to=TensorProto.FLOAT)
        if grid * patch != image.size:
            x = g.op("Slice", x, [0, 0], [grid * patch] * 2, [1, 2])
        x = g.op("Reshape", x, [0, grid, patch, grid, patch * 3])
        x = g.op("Reshape", g.op("Transpose", x, perm=[0, 1, 3, 2, 4]), [0, grid * grid, patch * patch * 3])
        mean, std = np.tile(image.mean, patch * patch), np.tile(image.std, patch * patch)
        x = g.op("Mul", g.op("Sub", x, 255 * mean), 1 / (255 * std))
        return g.op("MatMul", x, kernel.transpose(2, 3, 1, 0).reshape(-1, width))

    def _tokens(self, length: int | str) -> str:
        self._graph.inputs.append(port("ids", np.int32, "batch", length))
        return self._graph.op("Gather", self._weight("text_model.embeddings.token_embedding.weight"), "ids")

    def _blocks(
        self, x: str, tower: str, pool: Callable[[str], str] | None = None, masks: tuple[str, str] = ("", "")
    ) -> str:
        """With `pool`, which picks the one position that is read, the last block works out only that one."""
        g, layers = self._graph, self._architecture.layers
        for index in range(layers):
            block = f"{tower}.encoder.layers.{index}"
            keys = queries = self._norm(x, f"{block}.layer_norm1")
            mask = masks[0]
            if pool and index == layers - 1:
                x, mask = pool(x), masks[1]
                queries = self._norm(x, f"{block}.layer_norm1")
            x = g.op("Add", x, self._attention(queries, keys, mask, f"{block}.self_attn"))
            x = g.op("Add", x, self._mlp(self._norm(x, f"{block}.layer_norm2"), f"{block}.mlp"))
        return x

    def _attention(self, queries: str, keys: str, mask: str, name: str) -> str:
        g, heads = self._graph, self._architecture.heads
        q, k, v, out = (self._layer(f"{name}.{part}_proj") for part in ("q", "k", "v", "out"))
        width = len(q[1])
        scale, spread = (width // heads) ** -0.5, width // heads % int8.BLOCK == 0
        if spread:  # what int8 would do to the output layer's input at every run folds exactly into V
            gain = int8.balance(out[0])
            v = int8.rotate(v[0] * gain), int8.rotate(v[1] * gain)
            out = int8.rotate_inputs(out[0] / gain[:, None]), out[1]

        def by_head(x: str, layer: Linear, order: list[int]) -> str:
            x = g.op("Reshape", self._linear(x, layer), [0, 0, heads, width // heads])
            return g.op("Transpose", x, perm=order)

        scores = g.op(
            "MatMul",
            by_head(queries, (q[0] * scale, q[1] * scale), [0, 2, 1, 3]),
            by_head(keys, k, [0, 2, 3, 1]),
        )
        weights = g.op("Softmax", g.op("Add", scores, mask) if mask else scores, axis=-1)
        x = g.op("Transpose", g.op("MatMul", weights, by_head(keys, v, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
        return self._linear(g.op("Reshape", x, [0, 0, width]), out, int8.SPREAD if spread else "")

    def _attention_pool(self, x: str, name: str) -> str:
        """The one query is a constant: fold it into the keys, and project the values after averaging."""
        g, heads = self._graph, self._architecture.heads
        wq, wk, wv = np.split(self._weight(f"{name}.attention.in_proj_weight"), 3)
        bq, _, bv = np.split(self._weight(f"{name}.attention.in_proj_bias"), 3)
        width = len(bq)
        query = (wq @ self._weight(f"{name}.probe").ravel() + bq) * (width // heads) ** -0.5
        scorers = (query[:, None] * wk).reshape(heads, -1, width).sum(1)
        weights = g.op("Softmax", g.op("Transpose", g.op("MatMul", x, scorers.T), perm=[0, 2, 1]), axis=-1)
        means = g.op("Unsqueeze", g.op("MatMul", weights, x), [2])
        values = g.op("MatMul", means, wv.reshape(heads, -1, width).transpose(0, 2, 1))
        out, bias = self._layer(f"{name}.attention.out_proj")
        return self._linear(g.op("Reshape", values, [0, 1, width]), (out, bias + bv @ out), int8.EXACT)

    def _mlp(self, x: str, name: str) -> str:
        x = self._linear(x, self._layer(f"{name}.fc1"))
        x = ACTIVATIONS[self._architecture.activation](self._graph, x)
        return self._linear(x, self._layer(f"{name}.fc2"))

    def _norm(self, x: str, name: str) -> str:
        scale, bias = self._weight(f"{name}.weight"), self._weight(f"{name}.bias")
        return self._graph.op("LayerNormalization", x, scale, bias, epsilon=self._architecture.epsilon)

    def _layer(self, name: str) -> Linear:
        return self._weight(f"{name}.weight").T, self._weight(f"{name}.bias")

    def _linear(self, x: str, layer: Linear, int8_hint: str = "") -> str:
        return self._graph.op("Add", self._graph.op("MatMul", x, layer[0], doc_string=int8_hint), layer[1])

    def _finish(self, x: str, spec: ModelSpec) -> Graph:
        self._graph.op("Reshape", x, [-1, spec.dimensions], out="vectors")
        self._graph.outputs.append(port("vectors", np.float32, "batch", spec.dimensions))
        return self._graph
