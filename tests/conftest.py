import os
from pathlib import Path

import pytest

import twinlens  # noqa: F401  (turns the libraries' telemetry off before anything imports them)

os.environ["NO_VERSION_CHECK"] = "1"  # clip_client's own call home

UNIT_FOLDERS = {"wire", "system", "inputs", "inference", "pipeline", "runtime", "collection", "gateway"}

pytest_plugins = [
    f"tests.fixtures.{path.stem}" for path in sorted(Path(__file__).parent.glob("fixtures/[!_]*.py"))
]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A unit test needs no server and no model."""
    for item in items:
        is_light = item.path.parent.name in UNIT_FOLDERS and not item.get_closest_marker("real_model")
        if is_light and not {"cache_dir", "default_server"} & set(item.fixturenames):
            item.add_marker("unit")
