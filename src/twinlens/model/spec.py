"""What a model is, as data. A new model is a new value of these types, not a class."""

from dataclasses import dataclass
from typing import Literal

from twinlens.inputs.spec import ImageSpec, TextSpec

Tower = Literal["image", "text"]
TOWERS: tuple[Tower, ...] = ("image", "text")
# Where a folder of graphs keeps each, as in Immich's layout.
TOWER_FOLDERS: dict[Tower, str] = {"image": "visual", "text": "textual"}

Precision = Literal["fp32", "bf16", "fp16", "int8"]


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
