"""twinlens beside its baseline and its peers. Run `python -m benchmarks --help`."""

import os

import twinlens  # noqa: F401  (turns the libraries' telemetry off)

os.environ["NO_VERSION_CHECK"] = "1"
# Jina prints a traceback for each check of a peer that is still starting.
os.environ["JINA_LOG_LEVEL"] = "CRITICAL"
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
