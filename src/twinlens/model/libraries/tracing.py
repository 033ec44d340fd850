"""A torch tower as an ONNX graph."""

import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from twinlens.model.adapt import adapt
from twinlens.model.graph import OPSET, Graph
from twinlens.model.spec import ModelSpec, Tower


def trace(module: torch.nn.Module, tower: Tower, spec: ModelSpec) -> Graph:
    # Two items, since torch would take a batch of one to be fixed.
    if tower == "image":
        example = torch.zeros(2, 3, spec.image.size, spec.image.size)
    else:
        example = torch.full((2, spec.text.context_length), spec.text.pad_id + 1)
    with tempfile.TemporaryDirectory() as scratch, _quiet():
        path = Path(scratch, "tower.onnx")
        torch.onnx.export(
            module,
            (example,),
            path,
            input_names=["input"],
            opset_version=OPSET,
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
        # Its weights stay mapped after their file is gone.
        return adapt(path, tower, spec)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns at length about its own insides."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
