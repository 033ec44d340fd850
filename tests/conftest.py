import os
from pathlib import Path

import twinlens  # noqa: F401  (turns the libraries' telemetry off before anything imports them)

os.environ["NO_VERSION_CHECK"] = "1"  # clip_client's own call home

pytest_plugins = [
    f"tests.fixtures.{path.stem}" for path in sorted(Path(__file__).parent.glob("fixtures/[!_]*.py"))
]
