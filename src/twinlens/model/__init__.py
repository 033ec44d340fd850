"""From a model's name to its spec and graphs, by way of the cache."""

from twinlens.model.loader import load_model
from twinlens.model.model import Model

__all__ = ["Model", "load_model"]
