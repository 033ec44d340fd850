"""Runs a one-executor Flow under Jina's own runtime, on loopback. It is started with a peer's own Python.

usage: stock_flow.py PORT EXECUTOR_CLASS USES_WITH_JSON
"""

import json
import sys

from jina import Flow
from jina.orchestrate.orchestrator import BaseOrchestrator

# Jina's banner would ask outside hosts for these.
BaseOrchestrator.address_public = BaseOrchestrator.address_private = "127.0.0.1"

port, uses, uses_with = sys.argv[1:]
flow = Flow(host="127.0.0.1", port=int(port))
with flow.add(uses=uses, uses_with=json.loads(uses_with), host="127.0.0.1") as running:
    running.block()
