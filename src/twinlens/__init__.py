"""Image and text vectors from CLIP-family models, and reranking of one by the other."""

import importlib
import os
from typing import TYPE_CHECKING, Any

# These libraries call outside hosts unless told otherwise, some of them on import.
os.environ.update(
    JINA_OPTOUT_TELEMETRY="1",
    ORT_DISABLE_TELEMETRY="1",
    OPENVINO_TELEMETRY_OPTOUT="1",
    HF_HUB_DISABLE_TELEMETRY="1",
)

if TYPE_CHECKING:
    from twinlens.client import AsyncClient, Client
    from twinlens.client.items import Text, Url
    from twinlens.client.results import Embedding, ItemErrors, Match, TruncationWarning
    from twinlens.wire.errors import ServiceError

__all__ = [
    "AsyncClient",
    "Client",
    "Embedding",
    "ItemErrors",
    "Match",
    "ServiceError",
    "Text",
    "TruncationWarning",
    "Url",
]


def __getattr__(name: str) -> Any:
    """The client brings in Jina, which the numerical core and the command line's help do without."""
    if name in __all__:
        for module in ("wire.errors", "client.results", "client.items", "client"):
            if found := getattr(importlib.import_module(f"twinlens.{module}"), name, None):
                return found
    raise AttributeError(f"module 'twinlens' has no attribute {name!r}")
