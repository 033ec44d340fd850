"""Checkpoints that transformers saved.

twinlens builds CLIP's and SigLIP's graphs itself, which makes them faster. Any other family is traced.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from PIL.Image import Image

from twinlens.inputs.spec import TextSpec
from twinlens.model.graph import Graph
from twinlens.model.libraries import load_library, only_tensors
from twinlens.model.libraries.tracing import trace
from twinlens.model.readers import Reader, huggingface
from twinlens.model.readers.huggingface import FAMILIES, model_type
from twinlens.model.spec import ModelSpec, Tower

# As CLIP's. A BERT has room for 512, and every text would pay for all of them.
_LONGEST_CONTEXT = 77


def read_spec(folder: Path) -> ModelSpec:
    model = _model(folder)
    image = huggingface.image_spec(_image_processor(folder).to_dict(), model.config.vision_config.to_dict())
    bias = getattr(model, "logit_bias", None)
    blank = torch.zeros(1, 3, image.size, image.size)
    return ModelSpec(
        name="",
        dimensions=_ImageTower(model)(blank).shape[1],
        image=image,
        text=TextSpec("none", _context_length(model), _tokenizer(folder).pad_token_id),
        logit_scale=model.logit_scale.exp().item() if hasattr(model, "logit_scale") else None,
        logit_bias=None if bias is None else bias.item(),
        fingerprint="",
    )


def read_tokenizer(folder: Path) -> bytes:
    return _tokenizer(folder).backend_tokenizer.to_str().encode()


def read_graph(folder: Path, tower: Tower, spec: ModelSpec) -> Graph:
    return trace(load_tower(folder, tower), tower, spec)


def load_tower(folder: Path, tower: Tower) -> torch.nn.Module:
    model = _model(folder)
    setattr(model, "text_model" if tower == "image" else "vision_model", None)
    for weight in model.parameters():  # they are mapped from the file, which its owner may overwrite
        weight.data = weight.data.clone()
    if tower == "image":
        return _ImageTower(model).eval()
    if model_type(folder) in FAMILIES:  # each either stops at its end token or was trained on its padding
        return _TextTower(model, masked_id=None).eval()
    tokenizer = _tokenizer(folder)
    pads_with_end = tokenizer.pad_token_id == tokenizer.eos_token_id
    return _TextTower(model, masked_id=None if pads_with_end else tokenizer.pad_token_id).eval()


def for_export(folder: Path, spare: Path) -> tuple[Reader, Path]:
    if model_type(folder) not in FAMILIES:
        return load_library("transformers"), folder
    # Saved afresh, it has safetensors and a tokenizer.json, whatever it had before.
    for part in (_model, _image_processor, _tokenizer):
        part(folder).save_pretrained(spare)
    return huggingface, spare


def own_vectors(
    folder: Path, images: Sequence[Image], texts: Sequence[str]
) -> dict[Tower, NDArray[np.float32]]:
    model = _model(folder)
    pixels = _image_processor(folder)(list(images), return_tensors="pt")
    options = {"padding": "max_length", "truncation": True, "max_length": _context_length(model)}
    tokens = _own_tokenizer(folder)(list(texts), padding_side="right", return_tensors="pt", **options)
    if model_type(folder) in FAMILIES:
        tokens.pop("attention_mask", None)
    return {
        "image": model.get_image_features(**pixels).pooler_output.numpy(),
        "text": model.get_text_features(**tokens).pooler_output.numpy(),
    }


class _ImageTower(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.model.get_image_features(pixel_values=pixels).pooler_output


class _TextTower(torch.nn.Module):
    def __init__(self, model: Any, masked_id: int | None) -> None:
        super().__init__()
        self.model, self._masked_id = model, masked_id

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        mask = None if self._masked_id is None else (ids != self._masked_id).long()
        return self.model.get_text_features(input_ids=ids, attention_mask=mask).pooler_output


def _model(folder: Path) -> Any:
    huggingface.check_config(folder / "config.json", to_export=True)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    with only_tensors():
        model, report = transformers.AutoModel.from_pretrained(
            folder, dtype=torch.float32, weights_only=True, trust_remote_code=False, output_loading_info=True
        )
    if not (hasattr(model, "get_image_features") and hasattr(model, "get_text_features")):
        raise ValueError(f"a {model.config.model_type} model has no image and text towers")
    # transformers would go on with random values in their place.
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"it lacks {len(missing)} weights, such as {missing[0]}")
    return model.eval().requires_grad_(False)


def _image_processor(folder: Path) -> Any:
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)


def _tokenizer(folder: Path) -> Any:
    if model_type(folder) == "siglip":  # its own class runs SentencePiece, and cannot give a tokenizer.json
        if not (folder / "tokenizer.json").is_file():
            raise ValueError("it lacks tokenizer.json: copy that in from the model that it was tuned from")
        return transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _own_tokenizer(folder: Path) -> Any:
    """The class that transformers prepares the family's texts with. AutoTokenizer misses SigLIP2's."""
    tokenizer = _tokenizer(folder)
    if model_type(folder) == "siglip" and tokenizer.pad_token_id != tokenizer.eos_token_id:
        return transformers.Siglip2Tokenizer.from_pretrained(folder)
    return (
        transformers.AutoTokenizer.from_pretrained(folder)
        if (folder / "spiece.model").exists()
        else tokenizer
    )


def _context_length(model: Any) -> int:
    positions = model.config.text_config.max_position_embeddings
    return positions if model.config.model_type in FAMILIES else min(positions, _LONGEST_CONTEXT)
