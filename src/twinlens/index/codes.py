"""Vectors at four bits a dimension, which faiss scans to find the few that are worth comparing exactly.

A random rotation makes the numbers of any unit vector close to normal. So one set of levels suits all data with no
training, and the error of a rough cosine is known.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import faiss
import numpy as np
from numpy.typing import NDArray

from twinlens.index.store import Floats
from twinlens.system.cpus import usable_cpus

Rows = NDArray[np.int64]

# faiss interleaves the codes of this many rows.
BLOCK = 32
# Rows that one thread scans at a time.
_SHARD = 1024 * BLOCK
# Lloyd and Max's 16 levels for a standard normal number, and their mean squared error.
_LEVELS = np.array([0.1284, 0.3881, 0.6568, 0.9424, 1.2562, 1.6181, 2.0690, 2.7326], np.float32)
_ERROR = 0.0095
# A row is passed over if its rough cosine is this many standard deviations short.
_DEVIATIONS = 3


def new_rotation(dimensions: int) -> Floats:
    rotation, _ = np.linalg.qr(np.random.default_rng(0).standard_normal((dimensions, dimensions)))
    return rotation.astype(np.float32)


class Codes:
    """`encode` may run beside the other methods, which take one caller at a time."""

    def __init__(self, rotation: Floats) -> None:
        self._rotation, self._dimensions = rotation, len(rotation)
        self._levels = np.r_[-_LEVELS[::-1], _LEVELS] / math.sqrt(self._dimensions)
        self._shards: list[Any] = []
        self._threads = ThreadPoolExecutor(usable_cpus())

    def _new_shard(self, codes: NDArray[np.uint8] | None = None) -> Any:
        plain = faiss.IndexPQ(self._dimensions, self._dimensions, 4, faiss.METRIC_INNER_PRODUCT)
        faiss.copy_array_to_vector(np.tile(self._levels, self._dimensions), plain.pq.centroids)
        plain.is_trained = True
        if codes is not None:
            pairs = np.pad(codes, [(0, 0), (0, self._dimensions % 2)])
            plain.add_sa_codes(pairs[:, ::2] | pairs[:, 1::2] << 4)
        return faiss.IndexPQFastScan(plain, BLOCK)

    def encode(self, vectors: Floats) -> bytes:
        """The codes of one block, which may not be full yet."""
        edges = (self._levels[1:] + self._levels[:-1]) / 2
        shard = self._new_shard((vectors @ self._rotation > edges[:, None, None]).sum(0, np.uint8))
        return faiss.AlignedTable_to_array(shard.codes).tobytes()

    def load(self, block: int, codes: bytes) -> None:
        number, place = divmod(block, _SHARD // BLOCK)
        while len(self._shards) <= number:
            self._shards.append(self._new_shard())
            self._shards[-1].codes.resize(_SHARD // BLOCK * len(codes))
        shard = self._shards[number]
        memory = faiss.rev_swig_ptr(shard.codes.get(), shard.codes.size())
        memory.reshape(_SHARD // BLOCK, -1)[place] = np.frombuffer(codes, np.uint8)
        shard.ntotal = shard.ntotal2 = max(shard.ntotal, (place + 1) * BLOCK)

    def nearest(
        self, query: Floats, limit: int, allowed: NDArray[np.uint8], exact: Callable[[Rows], Floats]
    ) -> list[tuple[int, float]]:
        """The best rows among those with a bit in `allowed`, and their cosines as `exact` gives them."""
        # Rounding to the levels shrinks every cosine by this much.
        rotated = query[None] @ self._rotation / (1 - _ERROR)
        margin = _DEVIATIONS * math.sqrt(_ERROR / self._dimensions)

        def scan(count: int, number: int) -> tuple[Rows, Floats]:
            selector = faiss.IDSelectorBitmap(allowed[number * _SHARD // 8 :])
            only = faiss.SearchParameters(sel=selector)
            [rough], [rows] = self._shards[number].search(rotated, count, params=only)
            return rows[rows >= 0] + number * _SHARD, rough[rows >= 0]

        count = 2 * limit + 200
        found = list(self._threads.map(partial(scan, count), range(len(self._shards))))
        rows, rough = map(np.concatenate, zip(*found, strict=True))
        cosines = exact(rows := np.sort(rows[np.argsort(-rough)[: 2 * limit]]))
        if len(rows) > limit:
            floor = np.sort(cosines)[-limit] - margin
            # A shard whose last candidate is still in reach may have more.
            crowded = [number for number, (_, rough) in enumerate(found) if (rough >= floor).sum() == count]
            found += self._threads.map(partial(scan, _SHARD), crowded)
            others = np.setdiff1d(np.concatenate([each[rough >= floor] for each, rough in found]), rows)
            rows, cosines = np.r_[rows, others], np.r_[cosines, exact(others)]
        return [(int(rows[each]), float(cosines[each])) for each in np.lexsort([rows, -cosines])[:limit]]

    def close(self) -> None:
        self._threads.shutdown()
        self._shards.clear()
