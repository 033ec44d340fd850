"""The runtimes that can run a tower. A new one is a module here and its rows in `DEVICES`."""

import importlib
from typing import cast

from twinlens.backends.base import Backend, Placement, Runtime
from twinlens.backends.devices import AUTOMATIC, DEVICES, BackendSpec, parse_backend

__all__ = ["AUTOMATIC", "DEVICES", "Backend", "BackendSpec", "Placement", "load_runtime", "parse_backend"]


def load_runtime(name: str) -> Runtime:
    return cast(Runtime, importlib.import_module(f"{__name__}.{name}"))
