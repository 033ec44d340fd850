"""The client of a twinlens server, without the server's dependencies."""

from .client import *  # noqa: F403
from .client import __all__ as __all__
