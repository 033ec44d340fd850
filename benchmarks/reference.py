"""transformers in fp32: the vectors to agree with, and the graphs of the baseline."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

BATCH = 16


class Tower(torch.nn.Module):
    def __init__(self, model: Any, kind: str) -> None:
        super().__init__()
        self.model, self.kind = model, kind

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return getattr(self.model, f"get_{self.kind}_features")(inputs).pooler_output


class Reference:
    def __init__(self, name: str) -> None:
        model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval().requires_grad_(False)
        self.towers = {kind: Tower(model, kind).eval() for kind in ("image", "text")}
        is_clip = model.config.model_type == "clip"
        processor = transformers.CLIPImageProcessorPil if is_clip else transformers.SiglipImageProcessorPil
        self._processor = processor.from_pretrained(name)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        if (
            not is_clip and self._tokenizer.pad_token_id == 0
        ):  # AutoTokenizer forgets to lower-case for SigLIP2
            self._tokenizer = transformers.Siglip2Tokenizer.from_pretrained(name)
        self._length = model.config.text_config.max_position_embeddings

    def tensors(self, kind: str, items: Sequence[Any]) -> torch.Tensor:
        """Of image files or of texts, which only transformers prepares."""
        if kind == "image":
            images = [Image.open(item).convert("RGB") for item in items]
            return self._processor(images, return_tensors="pt")["pixel_values"]
        options = {"padding": "max_length", "truncation": True, "max_length": self._length}
        return self._tokenizer(list(items), padding_side="right", return_tensors="pt", **options)["input_ids"]

    def vectors(self, kind: str, items: Sequence[Any]) -> np.ndarray:
        parts = [
            self.towers[kind](self.tensors(kind, items[at : at + BATCH]))
            for at in range(0, len(items), BATCH)
        ]
        return torch.nn.functional.normalize(torch.cat(parts)).numpy()

    def export(self, kind: str, example: torch.Tensor, path: Path) -> None:
        name = "pixel_values" if kind == "image" else "input_ids"
        shapes = ({0: torch.export.Dim("batch")},)
        torch.onnx.export(
            self.towers[kind], (example,), path, input_names=[name], dynamic_shapes=shapes, verbose=False
        )
