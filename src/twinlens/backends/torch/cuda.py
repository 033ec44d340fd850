"""Keeps an NVIDIA GPU fed: bytes in through pinned memory, and one recorded CUDA graph for each batch size."""

from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from twinlens.backends.base import Placement
from twinlens.backends.torch.network import Network

_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)
_WARM_UP_RUNS = 3


class CudaBackend:
    batch_sizes: tuple[int, ...] = _BATCH_SIZES
    # One lane copies while the other computes.
    concurrency = 2

    def __init__(self, network: Network, placement: Placement) -> None:
        self.description = network.description
        self._lanes: SimpleQueue[_Lane] = SimpleQueue()
        with torch.cuda.device(network.device):
            for _ in range(self.concurrency):
                self._lanes.put(_Lane(network))

    def run(self, batch: NDArray[Any], *, alone: bool = False) -> NDArray[np.float32]:
        lanes = self._lanes
        lane = lanes.get()
        try:
            return lane.run(batch)
        finally:
            lanes.put(lane)

    def close(self) -> None:
        vars(self).pop("_lanes", None)
        torch.cuda.empty_cache()


class _Lane:
    """A stream with buffers and graphs of its own. It runs one batch at a time."""

    def __init__(self, network: Network) -> None:
        self._network = network  # the graphs point at its weights without owning them
        self._stream = torch.cuda.Stream()
        # Waiting sleeps, which leaves the core to the preprocess replicas.
        self._done = torch.cuda.Event(blocking=True)
        self._host_in = network.blank_batch(_BATCH_SIZES[-1]).pin_memory()
        self._host_out = torch.zeros(_BATCH_SIZES[-1], network.spec.dimensions).pin_memory()
        self._in, self._out = self._host_in.to(network.device), self._host_out.to(network.device)
        self._stream.wait_stream(torch.cuda.current_stream())
        # These graphs never run at once and leave nothing in their pool, so they can share the largest's.
        pool = torch.cuda.graph_pool_handle()
        self._graphs = {size: self._record(size, pool) for size in reversed(_BATCH_SIZES)}

    def run(self, batch: NDArray[Any]) -> NDArray[np.float32]:
        size = len(batch)
        self._host_in.numpy()[:size] = batch
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            self._in[:size].copy_(self._host_in[:size], non_blocking=True)
            self._graphs[size].replay()
            self._host_out[:size].copy_(self._out[:size], non_blocking=True)
            self._done.record()
        self._done.synchronize()
        return self._host_out.numpy()[:size].copy()

    def _record(self, size: int, pool: Any) -> Any:
        # cuBLAS and cuDNN set themselves up for each stream and shape, which must not happen while recording.
        with torch.cuda.stream(self._stream):
            for _ in range(_WARM_UP_RUNS):
                self._network(self._in[:size])
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, stream=self._stream):
            self._out[:size].copy_(self._network(self._in[:size]))
        return graph
