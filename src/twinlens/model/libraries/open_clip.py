"""Checkpoints that open_clip saved."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import open_clip
import torch
from numpy.typing import NDArray
from PIL.Image import Image
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors

from twinlens.model import open_clip_config
from twinlens.model.graph import Graph
from twinlens.model.libraries import load_library, only_tensors
from twinlens.model.libraries.tracing import trace
from twinlens.model.readers import Reader
from twinlens.model.spec import ModelSpec, Tower

_CONFIG = "open_clip_config.json"


def read_spec(folder: Path) -> ModelSpec:
    config, model = json.loads((folder / _CONFIG).read_bytes())["model_cfg"], _model(folder)
    # open_clip's own tokenizer has no pad token, and fills with 0.
    pad_id = getattr(getattr(_tokenizer(folder), "tokenizer", None), "pad_token_id", 0)
    bias = getattr(model, "logit_bias", None)
    return ModelSpec(
        name="",
        dimensions=config["embed_dim"],
        image=open_clip_config.image_spec(open_clip.get_model_preprocess_cfg(model), config["vision_cfg"]),
        text=open_clip_config.text_spec(config["text_cfg"], pad_id),
        logit_scale=model.logit_scale.exp().item(),
        logit_bias=None if bias is None else bias.item(),
        fingerprint="",
    )


def read_tokenizer(folder: Path) -> bytes:
    theirs = _tokenizer(folder)
    if isinstance(theirs, open_clip.SimpleTokenizer):
        return _as_tokenizer(theirs).to_str().encode()
    return theirs.tokenizer.backend_tokenizer.to_str().encode()


def read_graph(folder: Path, tower: Tower, spec: ModelSpec) -> Graph:
    return trace(load_tower(folder, tower), tower, spec)


def load_tower(folder: Path, tower: Tower) -> torch.nn.Module:
    return _Tower(_model(folder), tower).eval()


def for_export(folder: Path, spare: Path) -> tuple[Reader, Path]:
    return load_library("open_clip"), folder


def own_vectors(
    folder: Path, images: Sequence[Image], texts: Sequence[str]
) -> dict[Tower, NDArray[np.float32]]:
    model = _model(folder)
    config = open_clip.transform.PreprocessCfg(**open_clip.get_model_preprocess_cfg(model))
    preprocess = open_clip.transform.image_transform_v2(config, is_train=False)
    return {
        "image": model.encode_image(torch.stack([preprocess(image) for image in images])).numpy(),
        "text": model.encode_text(_tokenizer(folder)(list(texts))).numpy(),
    }


def assemble(name: str, weights: Path | None, folder: Path) -> None:
    """Make `folder` a checkpoint of open_clip's ARCHITECTURE::TAG, with `weights` in place of the tag's."""
    architecture, _, tag = name.replace("/", "-").replace("__", "::").partition("::")
    config = open_clip.get_model_config(architecture)
    if config is None:
        raise ValueError(f"open_clip has no architecture {architecture}")
    trained = open_clip.get_pretrained_cfg(architecture, tag)
    # Weights do not show their activation or preprocessing, and a wrong guess would go unnoticed.
    if not trained and not (weights and tag == "none"):
        tags = [*open_clip.list_pretrained_tags_by_model(architecture), *(["none"] if weights else [])]
        raise ValueError(f"write {architecture}::TAG, with one of the tags {', '.join(tags)}")
    if trained.get("quick_gelu"):  # open_clip only warns when the architecture's name leaves this out
        config["quick_gelu"] = True
    preprocess = open_clip.transform.merge_preprocess_dict({}, trained)
    (folder / _CONFIG).write_text(json.dumps({"model_cfg": config, "preprocess_cfg": preprocess}))
    if config["text_cfg"].get("hf_tokenizer_name"):
        open_clip.get_tokenizer(architecture).save_pretrained(folder)
    weights = weights or Path(open_clip.download_pretrained(trained))
    kind = "model.safetensors" if weights.suffix == ".safetensors" else "pytorch_model.bin"
    (folder / f"open_clip_{kind}").symlink_to(weights.resolve(strict=True))


class _Tower(torch.nn.Module):
    """Lets go of the other tower's weights."""

    def __init__(self, model: Any, tower: Tower) -> None:
        super().__init__()
        self.model, self._is_image = model, tower == "image"
        for name, _ in list(model.named_children()):
            if (name == "visual") != self._is_image:
                setattr(model, name, None)

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        return self.model.encode_image(batch) if self._is_image else self.model.encode_text(batch)


def _model(folder: Path) -> Any:
    with only_tensors():
        model = open_clip.create_model(f"local-dir:{folder}", require_pretrained=True, weights_only=True)
    return model.eval().requires_grad_(False)


def _tokenizer(folder: Path) -> Any:
    return open_clip.get_tokenizer(f"local-dir:{folder}")


def _as_tokenizer(theirs: Any) -> Tokenizer:
    """open_clip's tokenizer is Python code. This one gives the same ids from cleaned text."""
    merges = sorted(theirs.bpe_ranks, key=theirs.bpe_ranks.get)
    ours = Tokenizer(models.BPE(theirs.encoder, merges, end_of_word_suffix="</w>"))
    word = Regex(r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+")
    ours.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(word, "removed", invert=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    ends = [("start", theirs.sot_token_id), ("end", theirs.eot_token_id)]
    ours.post_processor = processors.TemplateProcessing(single="start $A end", special_tokens=ends)
    return ours
