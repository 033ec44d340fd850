"""How many processes the gateway and each stage need, so that no one interpreter holds up the devices."""

from collections.abc import Sequence

from twinlens.backends import BackendSpec
from twinlens.pipeline.flow_file import GATEWAY

# A process runs Python on one core at a time. From each one's share of a photo, in `benchmarks host`.
_CORES_PER_PROCESS = {GATEWAY: 5, "split": 32, "preprocess": 5, "rank": 32}
# Beside a small model on the processor, decoding and the hops are about a fifth of the work.
_SHARE_BESIDE_A_MODEL = 1 / 5


def process_counts(cores: int, backends: Sequence[BackendSpec]) -> dict[str, int]:
    """By role. `backends` are those that the encode replicas have chosen."""
    wanted = sum(spec.feeding_cores for spec in set(backends))
    feeding = max(min(cores, wanted), int(cores * _SHARE_BESIDE_A_MODEL))
    return {name: max(1, feeding // each) for name, each in _CORES_PER_PROCESS.items()}
