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
    from twinlens.client import (
        AsyncClient,
        Client,
        Embedding,
        ItemErrors,
        Match,
        Reply,
        ServiceError,
        Text,
        TruncationWarning,
        Url,
    )
    from twinlens.pipeline.in_process import load

__all__ = [
    "AsyncClient",
    "Client",
    "Embedding",
    "ItemErrors",
    "Match",
    "Reply",
    "ServiceError",
    "Text",
    "TruncationWarning",
    "Url",
    "load",
]


def __getattr__(name: str) -> Any:
    """Imported on first use, so that the command line's help waits for no library."""
    if name not in __all__:
        raise AttributeError(f"module 'twinlens' has no attribute {name!r}")
    module = "pipeline.in_process" if name == "load" else "client"
    return getattr(importlib.import_module(f"twinlens.{module}"), name)
