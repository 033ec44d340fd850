"""Checkpoints as the libraries that trained them load them. These modules need the `torch` extra."""

import importlib
import json
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from twinlens.model.failure import as_setup_error
from twinlens.model.readers import Reader
from twinlens.model.spec import Tower

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch.nn import Module

INSTALL = "install twinlens with its [torch] extra"


class Library(Reader, Protocol):
    """What each library's module defines, besides what a reader does."""

    def load_tower(self, folder: Path, tower: Tower) -> "Module":
        """In fp32. It turns normalised [n, 3, size, size] pixels, or int64 ids, into [n, dimensions]."""

    def for_export(self, folder: Path, spare: Path) -> tuple[Reader, Path]:
        """The reader that makes the best graphs of the checkpoint, and the folder, perhaps `spare`, to give it."""

    def own_vectors(
        self, folder: Path, images: Sequence["Image"], texts: Sequence[str]
    ) -> dict[Tower, NDArray[np.float32]]:
        """What the library makes of these with its own preprocessing."""


def library_of(folder: Path) -> Library | None:
    """None for a folder that holds only graphs."""
    config = folder / "config.json"
    has_own_weights = any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))
    if has_own_weights and config.is_file() and "model_type" in json.loads(config.read_bytes()):
        return load_library("transformers")
    return load_library("open_clip") if (folder / "open_clip_config.json").is_file() else None


def load_library(name: str) -> Library:
    with as_setup_error(f"this checkpoint needs {name}, which cannot be loaded", INSTALL):
        return cast(Library, importlib.import_module(f"{__name__}.{name}"))


@contextmanager
def only_tensors() -> Iterator[None]:
    """torch's own message for a refused pickle advises loading it unsafely."""
    try:
        yield
    except pickle.UnpicklingError:
        raise ValueError(
            "its weights are damaged, or pickled with objects that could run code: "
            "save the state dict alone, best with safetensors"
        ) from None
