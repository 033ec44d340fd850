"""What a model is, as data. A new model is a new value of these types, not a class."""

from dataclasses import dataclass
from typing import Literal

Tower = Literal["image", "text"]
TOWERS: tuple[Tower, ...] = ("image", "text")
# Where a folder of graphs keeps each, as in Immich's layout.
TOWER_FOLDERS: dict[Tower, str] = {"image": "visual", "text": "textual"}

Precision = Literal["fp32", "bf16", "fp16", "int8"]
Resize = Literal["crop", "squash"]


@dataclass(frozen=True)
class ImageSpec:
    size: int
    resize: Resize
    filter: Literal["bilinear", "bicubic", "lanczos", "nearest"]
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    # With "crop", the length that the short side takes first, where that is not `size`.
    short_side: int | None = None
    # Where the margin is odd: transformers rounds the crop's offset down, torchvision to even.
    crop_rounding: Literal["floor", "even"] = "floor"
    # The side of a vision transformer's patches, where it is known.
    patch: int | None = None


@dataclass(frozen=True)
class TextSpec:
    clean: Literal["clip", "siglip", "canonicalize", "whitespace", "none"]
    context_length: int
    pad_id: int
    # Whether padding leaves the vector unchanged, so that a batch may stop at its longest text.
    trimmable: bool = False


@dataclass(frozen=True)
class ModelSpec:
    name: str
    dimensions: int
    image: ImageSpec
    text: TextSpec
    # The trained multiplier of the cosine (not its logarithm); None where the files lack it.
    logit_scale: float | None
    # Present only for models trained with a sigmoid loss.
    logit_bias: float | None
    # Of the weights plus preprocessing. Vectors are comparable only when these are equal.
    fingerprint: str
