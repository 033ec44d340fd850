"""Keeps an NVIDIA GPU fed: bytes in through pinned memory, and one recorded CUDA graph for each batch size."""

import threading
from collections import defaultdict
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from twinlens.backends.base import Placement
from twinlens.backends.torch import LARGE_BATCHES
from twinlens.backends.torch.network import Network

_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)
_WARM_UP_RUNS = 3
# A process can record only one graph at a time, and must not empty torch's cache meanwhile.
_RECORDING = threading.Lock()
# By device. cuBLAS keeps a workspace for every stream that it has seen, so those of closed towers are used again.
_SPARE_STREAMS: defaultdict[Any, list[Any]] = defaultdict(list)


class CudaBackend:
    # One stream copies while the other computes.
    concurrency = 2

    def __init__(self, network: Network, placement: Placement) -> None:
        self._network, self.description = network, network.description
        sizes = _BATCH_SIZES + ((128,) if placement.variant == LARGE_BATCHES else ())
        # A trial runs only the smallest and the largest, and each size takes time to record.
        self.batch_sizes = (sizes[0], sizes[-1]) if placement.trial else sizes
        self._idle: SimpleQueue[_Runner] = SimpleQueue()
        with _RECORDING, torch.cuda.device(network.device):
            spare = _SPARE_STREAMS[network.device]
            for _ in range(self.concurrency):
                self._idle.put(
                    _Runner(network, spare.pop() if spare else torch.cuda.Stream(), self.batch_sizes)
                )

    def run(self, batch: NDArray[Any], *, alone: bool = False) -> NDArray[np.float32]:
        runner = self._idle.get()
        try:
            return runner.run(batch)
        finally:
            self._idle.put(runner)

    def close(self) -> None:
        with _RECORDING:
            _SPARE_STREAMS[self._network.device] += [self._idle.get().stream for _ in range(self.concurrency)]
            del self._idle
            self._network.close()


class _Runner:
    """A stream with buffers and graphs of its own. It runs one batch at a time."""

    def __init__(self, network: Network, stream: Any, sizes: tuple[int, ...]) -> None:
        self._network, self.stream = network, stream
        # Waiting sleeps, which leaves the core to the preprocess replicas.
        self._done = torch.cuda.Event(blocking=True)
        self._host_in = network.blank_batch(sizes[-1]).pin_memory()
        self._host_out = torch.zeros(sizes[-1], network.spec.dimensions).pin_memory()
        self._in, self._out = self._host_in.to(network.device), self._host_out.to(network.device)
        self.stream.wait_stream(torch.cuda.current_stream())
        # These graphs never run at once and leave nothing in their pool, so they can share the largest's.
        pool = torch.cuda.graph_pool_handle()
        self._graphs = {size: self._record(size, pool) for size in reversed(sizes)}

    def run(self, batch: NDArray[Any]) -> NDArray[np.float32]:
        size = len(batch)
        self._host_in.numpy()[:size] = batch
        with torch.cuda.device(self.stream.device), torch.cuda.stream(self.stream):
            self._in[:size].copy_(self._host_in[:size], non_blocking=True)
            self._graphs[size].replay()
            self._host_out[:size].copy_(self._out[:size], non_blocking=True)
            self._done.record()
        self._done.synchronize()
        return self._host_out.numpy()[:size].copy()

    def _record(self, size: int, pool: Any) -> Any:
        # cuBLAS and cuDNN set themselves up for each stream and shape, which must not happen while recording.
        with torch.cuda.stream(self.stream):
            for _ in range(_WARM_UP_RUNS):
                self._network(self._in[:size])
        graph = torch.cuda.CUDAGraph()
        # In the default mode, another tower's calls would fail while this one records.
        with torch.cuda.graph(graph, pool, self.stream, capture_error_mode="thread_local"):
            self._out[:size].copy_(self._network(self._in[:size]))
        return graph
