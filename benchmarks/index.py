"""Speed, memory and recall of the embedded index, for real text queries.

The library is synthetic: each vector mixes those of three real photos, with noise. Give a few hundred with --photos.
What is built stays in the work folder, and takes 4 GB.
"""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import twinlens
from benchmarks.setup import Setup
from twinlens.index import Owner, Record, SqliteStore
from twinlens.index.store import Floats
from twinlens.probes import workload

SIZES, QUERIES, AT_ONCE = (100_000, 1_000_000), 100, 4000

# In a process of its own, so that the first query pays for the imports and the memory is only the index's.
MEASURE = """
import time
start = time.perf_counter()
import json, pathlib, sys
import numpy as np
from twinlens.index import Owner, SqliteStore

queries = np.load(sys.argv[2])
store = SqliteStore(pathlib.Path(sys.argv[1]), Owner("", "", queries.shape[1]))
store.search(queries[0], 10)
figures = {"open and first query, s": time.perf_counter() - start, "its processor s": time.process_time()}
for name, where in {"a tenth by tag, ms": {"tenth": 3}, "ms": {}}.items():
    times, found, spent = [], [], time.process_time()
    for query in queries:
        start = time.perf_counter()
        found.append([int(match.id) for match in store.search(query, 10, where)])
        times.append(time.perf_counter() - start)
    figures[name] = 1000 * np.median(times)
figures["slowest ms"] = 1000 * max(times)
figures["processor ms"] = 1000 * (time.process_time() - spent) / len(queries)
import psutil
print(json.dumps([figures | {"MB": psutil.Process().memory_info().rss / 1e6}, found]))
"""


def library(photos: Floats, size: int) -> Iterator[tuple[int, Floats]]:
    """As spread out as the photos themselves, and a fifth of that is noise."""
    chance, centred = np.random.default_rng(0), photos - photos.mean(0)
    for start in range(0, size, AT_ONCE):
        weights = chance.random((AT_ONCE, 3), np.float32)
        weights /= np.linalg.norm(weights, axis=1, keepdims=True)
        mixed = np.einsum("nk,nkd->nd", weights, centred[chance.integers(len(photos), size=weights.shape)])
        noise = centred.std(0) * chance.standard_normal(mixed.shape, np.float32)
        vectors = photos.mean(0) + 0.8**0.5 * mixed + 0.2**0.5 * noise
        yield start, vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def build(path: Path, photos: Floats, queries: Floats, size: int) -> Any:
    """Gives each query's true best ten, by NumPy."""
    cosines = np.empty((len(queries), size), np.float32)
    with closing(SqliteStore(path, Owner("", "", photos.shape[1]))) as store:
        for start, vectors in library(photos, size):
            store.put(Record(str(row), each, {"tenth": row % 10}) for row, each in enumerate(vectors, start))
            cosines[:, start : start + AT_ONCE] = queries @ vectors.T
    return np.array([np.argpartition(-each, 10)[:10].tolist() for each in cosines])


def run(setup: Setup) -> list[dict[str, Any]]:
    folder, rows = setup.folder("index"), []

    def kept(name: str, make: Callable[..., Any], *arguments: Any) -> Any:
        if not (path := folder / f"{name}.npy").exists():
            np.save(path, make(*arguments))
        return np.load(path)

    def encode(items: list[Any]) -> Floats:
        with twinlens.load(setup.model) as model:
            return model.encode(items)

    photos = kept("photos", encode, setup.photos)
    queries = kept(
        "queries", encode, [each.rpartition(" ")[0] for each in islice(workload.prompts(), QUERIES)]
    )
    for size in SIZES:
        path = folder / f"{size}.sqlite"
        best = kept(f"best-{size}", build, path, photos, queries, size)
        # The first run brings the file into the system's cache.
        for _ in range(2):
            output = subprocess.check_output([sys.executable, "-c", MEASURE, path, folder / "queries.npy"])
        figures, found = json.loads(output)
        recall = np.mean([np.isin(true, given) for true, given in zip(best, found, strict=True)])
        rows.append(
            {
                "vectors": f"{size:,}",
                **figures,
                "recall@10": f"{recall:.3f}",
                "disk MB": path.stat().st_size / 1e6,
            }
        )
    return rows
