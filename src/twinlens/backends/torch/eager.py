"""One call at a time, spread over the whole CPU or Apple GPU."""

import threading
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from twinlens.backends.base import Placement
from twinlens.backends.graphs import cpu_batch_sizes
from twinlens.backends.torch.network import Network
from twinlens.model.feed import text_lengths

_LARGEST_BATCH = 32
# Shared by the towers: torch's Metal code is not safe in two threads at once.
_TURN = threading.Lock()


class EagerBackend:
    concurrency = 1

    def __init__(self, network: Network, placement: Placement) -> None:
        self._network, self._threads = network, placement.threads
        self.description = network.description
        largest = _LARGEST_BATCH
        if placement.spec.shares_processor:
            largest = min(largest, cpu_batch_sizes(network.spec, network.tower)[-1] * placement.threads)
        self.batch_sizes = tuple(range(1, largest + 1))

    def run(self, batch: NDArray[Any], *, alone: bool = False) -> NDArray[np.float32]:
        network = self._network
        if network.tower == "text" and network.spec.text.trimmable:
            batch = batch[:, : text_lengths(batch, network.spec.text).max()]
        with _TURN:
            callers_threads = torch.get_num_threads()
            torch.set_num_threads(self._threads)
            try:
                return network(torch.tensor(batch, device=network.device)).cpu().numpy()
            finally:
                torch.set_num_threads(callers_threads)  # the count is the whole program's

    def close(self) -> None:
        if network := vars(self).pop("_network", None):
            with _TURN:
                network.close()
