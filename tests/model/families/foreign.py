"""Folders in the shapes that Immich and clip-as-service keep, with graphs from torch's own exporters."""

import json
import shutil
import warnings

import numpy as np
import onnx
import torch


class Call(torch.nn.Module):
    def __init__(self, module, function):
        super().__init__()
        self.module, self.function = module, function

    def forward(self, *inputs):
        return torch.nn.functional.normalize(self.function(*inputs), dim=-1)


def write_graph(path, module, function, examples, *, free_batch=False, newer=False):
    """`newer` is the dynamo exporter at opset 23, and otherwise it is TorchScript's at 17."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if newer:
        options = {
            "opset_version": 23,
            "dynamic_shapes": (tuple({0: "n"} for _ in examples),),
            "verbose": False,
        }
    else:
        options = {"opset_version": 17, "dynamic_axes": {name: {0: "n"} for name in examples if free_batch}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Call(module, function).eval(),
            tuple(examples.values()),
            path,
            input_names=list(examples),
            output_names=["unit_vectors"],
            dynamo=newer,
            **options,
        )


def write_immich(folder, model, encode_image, encode_text, *, config, preprocess, tokenizer, newer=False):
    """`tokenizer` is a folder with tokenizer.json and tokenizer_config.json."""
    size, length = np.ravel(preprocess["size"])[0], config["text_cfg"].get("context_length", 77)
    mean, std = 255 * torch.tensor([preprocess["mean"], preprocess["std"]])
    visual, textual = folder / "visual/model.onnx", folder / "textual/model.onnx"
    if newer:
        pixels = {"image": torch.zeros(2, size, size, 3, dtype=torch.uint8)}
        write_graph(
            visual, model, lambda x: encode_image(((x - mean) / std).permute(0, 3, 1, 2)), pixels, newer=True
        )
    else:
        write_graph(visual, model, encode_image, {"image": torch.zeros(1, 3, size, size)})
    ids = {"text": torch.full((2 if newer else 1, length), 5, dtype=torch.int32)}
    write_graph(textual, model, encode_text, ids, newer=newer)
    if newer:
        _halve_token_table(textual)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "visual/preprocess_cfg.json").write_text(json.dumps(preprocess))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tokenizer / name, folder / "textual")
    return folder


def loosen_weights(path):
    """A file for each weight, as torch leaves them beside a graph of over 2 GB."""
    onnx.save(onnx.load(path), path, save_as_external_data=True, all_tensors_to_one_file=False)


def _halve_token_table(path):
    model = onnx.load(path)
    graph = model.graph
    table = next(tensor for tensor in graph.initializer if "token_embedding" in tensor.name)
    halved = onnx.numpy_helper.to_array(table).astype(np.float16)
    table.CopyFrom(onnx.numpy_helper.from_array(halved, table.name))
    index, gather = next((i, node) for i, node in enumerate(graph.node) if table.name in node.input)
    graph.node.insert(
        index + 1, onnx.helper.make_node("Cast", ["rows"], gather.output, to=onnx.TensorProto.FLOAT)
    )
    gather.output[0] = "rows"
    graph.ClearField("value_info")
    onnx.save(model, path)
    path.with_name(f"{path.name}.data").unlink()
