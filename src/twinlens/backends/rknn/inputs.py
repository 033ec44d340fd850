"""What a compiled model says about itself, and the arrays that it takes."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from twinlens.backends.precompiled import Tensor, lay_out, mismatch, normalise, takes_images
from twinlens.model import Model
from twinlens.model.feed import Feed
from twinlens.model.spec import Tower
from twinlens.wire.errors import Code, ServiceError

# Raise this when the meaning of an exported model's inputs changes.
FORMAT = 1
CUSTOM_STRING = json.dumps({"twinlens": FORMAT, "dims": [{}]})
# With a token id after it, names an input that is 1 where the text has that token and 0 elsewhere.
IS_TOKEN = "is_token_"

Maker = Callable[[NDArray[Any]], NDArray[Any]]


@dataclass(frozen=True)
class Metadata:
    """From the custom string, which Immich's newer models and twinlens's own have, and older ones lack."""

    normalises: bool = False
    # None where the model does not say.
    shape_count: int | None = None

    @classmethod
    def parse(cls, custom_string: str, path: Path) -> Self:
        try:
            declared = json.loads(custom_string)
            count = len(declared["dims"])
        except (ValueError, TypeError, KeyError):
            return cls()
        if declared.get("twinlens", FORMAT) != FORMAT:
            raise ServiceError(Code.SETUP, f"{path} is from another version of twinlens: export it again")
        return cls(normalises=True, shape_count=count)


def fits(shape: Sequence[int], model: Model, tower: Tower) -> bool:
    if tower == "image":
        return takes_images(shape, model.spec.image)
    return tuple(shape[1:2]) == (model.spec.text.context_length,)


def input_makers(
    model: Model, tower: Tower, tensors: Sequence[Tensor], metadata: Metadata, path: Path
) -> list[Maker]:
    """For each input, the function that makes it from a batch."""
    if not all(fits(tensor.shape, model, tower) for tensor in tensors) or (
        tower == "image" and len(tensors) > 1
    ):
        raise mismatch(path, tensors, model)
    if tower == "text":
        return [_text_maker(model, tensor, path) for tensor in tensors]
    shape, image = tensors[0].shape, model.spec.image
    if metadata.normalises:
        return [lambda pixels: lay_out(pixels, shape)]
    return [lambda pixels: lay_out(normalise(pixels, image), shape)]


def _text_maker(model: Model, tensor: Tensor, path: Path) -> Maker:
    name, text = tensor.name, model.spec.text
    if name in ("embeddings", "token_embeds"):  # twinlens's name and Immich's
        feed = Feed(model.folder, text, {"embeddings": tensor.shape})
        return lambda ids: feed(ids)["embeddings"]
    if name.startswith(IS_TOKEN):
        token = int(name.removeprefix(IS_TOKEN))
        return lambda ids: (ids == token).astype(np.float32)
    if name == "attention_mask":
        return lambda ids: (ids != text.pad_id).astype(tensor.dtype)
    if len(tensor.shape) != 2 or not np.can_cast(np.int32, tensor.dtype):
        raise mismatch(path, [tensor], model)
    return lambda ids: ids.astype(tensor.dtype)
