"""Immich's folders: ONNX towers from open_clip or M-CLIP, with open_clip's configuration."""

import json
from dataclasses import replace
from pathlib import Path

from tokenizers import Tokenizer

from twinlens.model import adapt, open_clip_config
from twinlens.model.graph import Graph
from twinlens.model.spec import TOWER_FOLDERS, ModelSpec, Tower


def read_spec(folder: Path) -> ModelSpec:
    config = json.loads((folder / "config.json").read_bytes())
    preprocess = json.loads((folder / "visual/preprocess_cfg.json").read_bytes())
    image = open_clip_config.image_spec(preprocess, config.get("vision_cfg", {}))
    text = open_clip_config.text_spec(config["text_cfg"], _pad_id(folder))
    # An M-CLIP folder has the configuration of the model that lent it the image tower.
    multilingual = adapt.MASK in adapt.input_shapes(_graph(folder, "text"))
    return ModelSpec(
        name="",
        dimensions=config["embed_dim"],
        image=replace(image, crop_rounding="floor"),  # as Immich crops
        text=replace(text, clean="none") if multilingual else text,
        # The configuration has only the values that training started from.
        logit_scale=None,
        logit_bias=None,
        fingerprint="",
    )


def read_tokenizer(folder: Path) -> bytes:
    return (folder / "textual/tokenizer.json").read_bytes()


def read_graph(folder: Path, tower: Tower, spec: ModelSpec) -> Graph:
    return adapt.adapt(_graph(folder, tower), tower, spec)


def _graph(folder: Path, tower: Tower) -> Path:
    return folder / TOWER_FOLDERS[tower] / "model.onnx"


def _pad_id(folder: Path) -> int:
    token = json.loads((folder / "textual/tokenizer_config.json").read_bytes())["pad_token"]
    token = token if isinstance(token, str) else token["content"]
    pad_id = Tokenizer.from_buffer(read_tokenizer(folder)).token_to_id(token)
    if pad_id is None:
        raise ValueError(f"its tokenizer lacks the pad token {token}")
    return pad_id
