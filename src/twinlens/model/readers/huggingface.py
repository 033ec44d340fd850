"""CLIP, SigLIP and SigLIP2 checkpoints as transformers saves them."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (lets NumPy, and so safetensors, read bfloat16)
import numpy as np
from safetensors import safe_open

from twinlens.inputs.spec import ImageSpec, TextSpec
from twinlens.model.graph import Graph
from twinlens.model.open_clip_config import OPENAI_MEAN, OPENAI_STD
from twinlens.model.readers import pickled
from twinlens.model.spec import ModelSpec, Tower
from twinlens.model.towers import ACTIVATIONS, Architecture, Array, TowerBuilder
from twinlens.wire.errors import Code, ServiceError


@dataclass(frozen=True)
class Family:
    towers: dict[Tower, Callable[[TowerBuilder, ModelSpec], Graph]]
    # The weight with a row for each dimension of a vector.
    projection: str
    # Whether the text tower stops at the end token. If not, it was trained on its padding.
    causal: bool
    sigmoid_loss: bool
    # transformers' defaults, which a config leaves out.
    vision: dict[str, Any]
    text: dict[str, Any]
    processor: dict[str, Any]


_CLIP = {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5, "num_hidden_layers": 12}
_SIGLIP = {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6, "num_hidden_layers": 12}
# By model_type. SigLIP2 at a fixed size has SigLIP's.
FAMILIES = {
    "clip": Family(
        {"image": TowerBuilder.clip_image, "text": TowerBuilder.clip_text},
        projection="text_projection.weight",
        causal=True,
        sigmoid_loss=False,
        vision={**_CLIP, "num_attention_heads": 12, "image_size": 224, "patch_size": 32},
        text={**_CLIP, "num_attention_heads": 8, "max_position_embeddings": 77, "eos_token_id": 49407},
        processor={"resample": 3, "do_center_crop": True, "image_mean": OPENAI_MEAN, "image_std": OPENAI_STD},
    ),
    "siglip": Family(
        {"image": TowerBuilder.siglip_image, "text": TowerBuilder.siglip_text},
        projection="text_model.head.weight",
        causal=False,
        sigmoid_loss=True,
        vision={**_SIGLIP, "num_attention_heads": 12, "image_size": 224, "patch_size": 16},
        text={**_SIGLIP, "num_attention_heads": 12, "max_position_embeddings": 64},
        processor={"resample": 3, "do_center_crop": False, "image_mean": (0.5,) * 3, "image_std": (0.5,) * 3},
    ),
}
# By Pillow's numbers.
_FILTERS: dict[int, Any] = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}


def read_spec(folder: Path) -> ModelSpec:
    weight, family = _weights(folder), _family(folder)
    length = _config(folder, "text")["max_position_embeddings"]
    pad_id = _end_id(folder) if family.causal else _pad_id(folder)
    return ModelSpec(
        name="",
        dimensions=len(weight(family.projection)),
        image=_image_spec(folder),
        text=TextSpec(model_type(folder), length, pad_id, trimmable=family.causal),
        logit_scale=math.exp(weight("logit_scale").item()),
        logit_bias=weight("logit_bias").item() if family.sigmoid_loss else None,
        fingerprint="",
    )


def read_tokenizer(folder: Path) -> bytes:
    return (folder / "tokenizer.json").read_bytes()


def read_graph(folder: Path, tower: Tower, spec: ModelSpec) -> Graph:
    config = _config(folder, "vision" if tower == "image" else "text")
    if config["hidden_act"] not in ACTIVATIONS:
        raise ValueError(f"the activation {config['hidden_act']} is not supported")
    keys = ("num_hidden_layers", "num_attention_heads", "hidden_act", "layer_norm_eps")
    builder = TowerBuilder(_weights(folder), Architecture(*(config[key] for key in keys)))
    return _family(folder).towers[tower](builder, spec)


def _json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def model_type(folder: Path) -> Any:
    return _json(folder / "config.json").get("model_type")


def check_config(path: Path, *, to_export: bool = False) -> None:
    """Refuse what the config alone shows to be unsupported."""
    kind = _json(path).get("model_type")
    if kind == "siglip2":  # at a fixed size, SigLIP2 says "siglip"
        problem = "is a NaFlex model, whose images vary in size: use a SigLIP2 with a size in its name"
    elif kind not in FAMILIES and not to_export:
        problem = f"cannot be served as it is, since its model_type is {kind}: try `twinlens export`"
    else:
        return
    raise ServiceError(Code.SETUP, f"the checkpoint {problem}")


def _family(folder: Path) -> Family:
    check_config(folder / "config.json")
    return FAMILIES[model_type(folder)]


def _config(folder: Path, part: str) -> dict[str, Any]:
    config = _json(folder / "config.json")
    # Early CLIP checkpoints keep the values that count under the second key.
    given = config.get(f"{part}_config_dict") or config.get(f"{part}_config") or {}
    return getattr(_family(folder), part) | given


def _weights(folder: Path) -> Callable[[str], Array]:
    files = [safe_open(path, "numpy") for path in sorted(folder.glob("model*.safetensors"))]
    tensors: dict[str, Any] = {name: partial(file.get_tensor, name) for file in files for name in file.keys()}  # noqa: SIM118
    for path in () if files else folder.glob("pytorch_model*.bin"):
        tensors |= pickled.read_tensors(path)
    return lambda name: tensors[name]().astype(np.float32, copy=False)


def _image_spec(folder: Path) -> ImageSpec:
    alone = folder / "preprocessor_config.json"
    given = _json(alone) if alone.exists() else _json(folder / "processor_config.json")["image_processor"]
    config = _family(folder).processor | {k: v for k, v in given.items() if v is not None}
    return image_spec(config, _config(folder, "vision"))


def image_spec(config: dict[str, Any], vision: dict[str, Any]) -> ImageSpec:
    """From the whole configurations of an image processor and its tower."""
    size = vision["image_size"]
    resized = config.get("size", size)
    short_side = resized if isinstance(resized, int) else resized.get("shortest_edge")
    crop = config.get("do_center_crop") and short_side
    normalised = config.get("do_normalize", True)
    return ImageSpec(
        size=size,
        resize="crop" if crop else "squash",
        filter=_FILTERS[config["resample"]],
        mean=tuple(config["image_mean"]) if normalised else (0.0, 0.0, 0.0),
        std=tuple(config["image_std"]) if normalised else (1.0, 1.0, 1.0),
        patch=vision.get("patch_size"),
        short_side=short_side if crop and short_side != size else None,
    )


def _special_ids(folder: Path) -> dict[str, int]:
    return {token["content"]: token["id"] for token in _json(folder / "tokenizer.json")["added_tokens"]}


def _pad_id(folder: Path) -> int:
    # The model's config holds a stale default; the tokenizer's is what transformers pads with.
    token = _json(folder / "tokenizer_config.json")["pad_token"]
    return _special_ids(folder)[token if isinstance(token, str) else token["content"]]


def _end_id(folder: Path) -> int:
    end_id = _config(folder, "text")["eos_token_id"]
    # Early configs say 2 by mistake. Their end token is the last in the vocabulary.
    return max(_special_ids(folder).values()) if end_id == 2 else end_id
