"""The Python interface. With `wire` it is also installed as twinlens_client, so both use relative imports."""

from ..wire.errors import ServiceError
from ..wire.search import Hit
from .items import Text, Url
from .labels import Labelled
from .remote import AsyncClient, Client
from .results import Embedding, ItemErrors, Match, Reply, TruncationWarning

__all__ = [
    "AsyncClient",
    "Client",
    "Embedding",
    "Hit",
    "ItemErrors",
    "Labelled",
    "Match",
    "Reply",
    "ServiceError",
    "Text",
    "TruncationWarning",
    "Url",
]
