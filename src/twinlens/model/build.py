"""Fills a model's cache entries. Only a cold cache imports this."""

import json
import logging
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np

from twinlens import probes
from twinlens.inputs import pieces
from twinlens.inputs.images import ImagePreprocessor
from twinlens.inputs.texts import TextPreprocessor
from twinlens.model import fp16, hub, int8
from twinlens.model.feed import Feed, save_token_table
from twinlens.model.graph import Graph, attribute, dimensions, port
from twinlens.model.readers import Reader
from twinlens.model.spec import ModelSpec, Precision, Tower

log = logging.getLogger(__name__)

# Each precision's files. Both kinds of int8 are built, since a cache may move to another processor.
_CONVERSIONS: dict[Precision, dict[str, Callable[[Graph], None]]] = {
    "fp16": {"fp16.onnx": fp16.halve},
    "int8": {"int8.onnx": int8.quantize, "narrow.onnx": partial(int8.quantize, narrow=True)},
}


def build_model(
    reader: Reader, source: Path, spec: ModelSpec, folder: Path, towers: tuple[Tower, ...]
) -> None:
    log.info("Building the graphs of %s", spec.name)
    (folder / "spec.json").write_text(json.dumps(asdict(spec)))
    if "text" in towers:
        (folder / "tokenizer.json").write_bytes(reader.read_tokenizer(source))
        pieces.convert(folder / "tokenizer.json")
    for tower in towers:
        graph = reader.read_graph(source, tower, spec)
        if tower == "text":
            _lift_token_table(graph, source, folder)
        graph.save(folder / f"{tower}.onnx")
        del graph
        _write_reference(spec, tower, folder)


def convert(exact: Path, precision: Precision, folder: Path) -> None:
    log.info("Converting the %s tower to %s", exact.stem, precision)
    for name, rewrite in _CONVERSIONS[precision].items():
        graph = Graph.load(exact, prefix=precision)
        rewrite(graph)
        graph.save(folder / name)


def _lift_token_table(graph: Graph, source: Path, folder: Path) -> None:
    """Make the tokens' embeddings an input. Their table can outweigh the tower, and few rows are read."""
    ids, ranks = {"ids"}, graph.ranks()
    for node in graph.nodes:
        same_shape = node.op_type == "Reshape" and ranks.get(node.output[0]) == 2
        if (same_shape or node.op_type in ("Cast", "Identity")) and node.input[0] in ids:
            ids.add(node.output[0])
        elif node.op_type == "Gather" and node.input[1] in ids and attribute(node, "axis", 0) == 0:
            table = graph.weights.get(node.input[0])
            if table is not None and table.ndim == 2 and table.dtype == np.float32:
                lasting = sorted(source.glob("*.safetensors")) if hub.is_download(source) else []
                save_token_table(folder, table, lasting)
                graph.inputs.append(
                    port("embeddings", np.float32, *dimensions(graph.inputs[0]), table.shape[1])
                )
                node.op_type, node.input[:] = "Identity", ["embeddings"]
                node.ClearField("attribute")
                return


def _write_reference(spec: ModelSpec, tower: Tower, folder: Path) -> None:
    import onnxruntime

    if tower == "image":
        images = ImagePreprocessor(spec.image)
        inputs = np.stack([images.from_bytes(photo.read_bytes()) for photo in probes.PHOTOS])
    else:
        texts = TextPreprocessor(spec.text, folder / "tokenizer.json")
        inputs = np.stack([texts.tokenize(text).ids for text in probes.TEXTS])
    session = onnxruntime.InferenceSession(folder / f"{tower}.onnx", providers=["CPUExecutionProvider"])
    feed = Feed(folder, spec.text, {value.name: value.shape for value in session.get_inputs()})
    copies = feed.fixed_batch or 1
    vectors = np.stack([session.run(None, feed(np.stack([item] * copies)))[0][0] for item in inputs])
    if vectors.shape[1:] != (spec.dimensions,):
        raise ValueError(
            f"its {tower} tower gives {vectors[0].size} numbers, and its config says {spec.dimensions}"
        )
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    np.savez(folder / f"{tower}.reference.npz", inputs=inputs, vectors=vectors)
