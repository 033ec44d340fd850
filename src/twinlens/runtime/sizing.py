"""How many processes the gateway and each stage need, so that no one interpreter holds up the devices."""

from collections.abc import Sequence

from twinlens.backends import BackendSpec
from twinlens.pipeline.topology import GATEWAY

# A process runs Python on one core at a time. From each one's share of a photo, in `benchmarks host`.
_CORES_PER_PROCESS = {GATEWAY: 5, "split": 32, "preprocess": 2, "rank": 32}
# An NVIDIA card can take the photos of about this many cores.
_CORES_PER_CARD = 16
# Beside a small model on the processor, decoding and the hops are about a fifth of the work.
_SHARE_BESIDE_A_MODEL = 1 / 5


def process_counts(cores: int, backends: Sequence[BackendSpec]) -> dict[str, int]:
    """`backends` are those that the encode replicas have chosen."""
    cards = {spec for spec in backends if spec.device.startswith(("cuda", "tensorrt"))}
    feeding = max(min(cores, _CORES_PER_CARD * len(cards)), int(cores * _SHARE_BESIDE_A_MODEL))
    return {name: max(1, feeding // each) for name, each in _CORES_PER_PROCESS.items()}
