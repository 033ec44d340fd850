"""How a model wants its images and texts prepared, as data."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from twinlens.wire.shared_memory import Span

Resize = Literal["crop", "squash"]


@dataclass(frozen=True)
class ImageSpec:
    size: int
    # "immich" crops the pixels as they are stored: nothing is turned, and profile and alpha are ignored.
    resize: Resize | Literal["immich"]
    filter: Literal["bilinear", "bicubic", "lanczos", "nearest"]
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    # With "crop", the length that the short side takes first, where that is not `size`.
    short_side: int | None = None
    # Where the margin is odd: transformers rounds the crop's offset down, torchvision to even.
    crop_rounding: Literal["floor", "even"] = "floor"
    # The side of a vision transformer's patches, where it is known.
    patch: int | None = None


class SharedImage(NamedTuple):
    """A file in shared memory, and the place there for its pixels."""

    file: Span
    pixels: Span


@dataclass(frozen=True)
class Preview:
    """Asks a decoder for a JPEG of a file, at most `side` pixels each way, in place of a model's pixels."""

    data: bytes
    side: int


@dataclass(frozen=True)
class TextSpec:
    # "clip", "canonicalize" and "whitespace" are open_clip's. "siglip" and "lower" (SigLIP2) are transformers'.
    clean: Literal[
        "clip", "canonicalize", "whitespace", "siglip", "lower", "none", "immich", "immich-canonicalize"
    ]
    context_length: int
    pad_id: int
    # Whether padding leaves the vector unchanged, so that a batch may stop at its longest text.
    trimmable: bool = False
