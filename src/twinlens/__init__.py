"""Image and text vectors from CLIP-family models, and reranking of one by the other."""

import importlib
import os
from typing import TYPE_CHECKING, Any

# These libraries call outside hosts unless told otherwise, some of them on import.
# This is the one change that twinlens makes to a program that imports it.
os.environ.update(
    JINA_OPTOUT_TELEMETRY="1",
    ORT_DISABLE_TELEMETRY="1",
    OPENVINO_TELEMETRY_OPTOUT="1",
    HF_HUB_DISABLE_TELEMETRY="1",
)

if TYPE_CHECKING:
    from twinlens.client import *  # noqa: F403
    from twinlens.pipeline.in_process import load as load


def __getattr__(name: str) -> Any:
    """Imported on first use, so that the command line's help waits for no library."""
    if name == "load":
        return importlib.import_module("twinlens.pipeline.in_process").load
    if name == "__all__" or name[:1].isupper():
        client = importlib.import_module("twinlens.client")
        return [*client.__all__, "load"] if name == "__all__" else getattr(client, name)
    raise AttributeError(f"module 'twinlens' has no attribute {name!r}")
