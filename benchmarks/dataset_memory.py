"""The peak memory of `twinlens embed` at two sizes of data set. A stand-in gives the vectors, at no cost."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.datasets import TABLES, write_inputs
from benchmarks.setup import Setup

SIZES = (10_000, 100_000)
# Linux starts a child's ru_maxrss at its parent's, so the child reads its own peak.
COMMAND = """
import contextlib, re, sys, types, numpy
from twinlens import Embedding, cli
from twinlens.cli import embed

random = numpy.random.default_rng(0).random
embed.connect = lambda *_: contextlib.nullcontext(types.SimpleNamespace(
    info=lambda: types.SimpleNamespace(model="none", fingerprint="0", dimensions=768),
    stream=lambda items: (Embedding(0, random(768, "f4")) for _ in items),
))
assert cli.main() == 0
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def run(setup: Setup) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [{"input": name} for name in TABLES]
    for size in SIZES:
        with tempfile.TemporaryDirectory(dir=setup.work) as folder:
            write_inputs(Path(folder), (os.urandom(4000) for _ in range(size)))
            for row in rows:
                command = [
                    sys.executable,
                    "-c",
                    COMMAND,
                    "embed",
                    row["input"],
                    "-o",
                    f"{row['input']}.parquet",
                ]
                peak = subprocess.run(command, cwd=folder, check=True, capture_output=True).stdout
                row[f"{size:,} rows, MiB"] = int(peak) / 1024
    return rows
