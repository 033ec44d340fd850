"""`twinlens bench`: time a server through gRPC, on inputs that never repeat."""

import argparse
import json
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from twinlens import probes
from twinlens.cli.connect import add_server_flags, connect
from twinlens.probes import workload
from twinlens.wire.errors import Code, ServiceError

if TYPE_CHECKING:
    from twinlens.client.session import Session

_LONE_CALLS = 15
_WARM_UP_ITEMS = 16
# Inputs are made before the clock starts, and held in memory.
_MOST_ITEMS = 10_000


@dataclass(frozen=True)
class Timing:
    items: int
    per_second: float
    lone_median_ms: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seconds", type=float, default=10, help="About how long to time each kind. [10]")
    parser.add_argument("--photos", type=Path, help="A folder of JPEGs to crop the 500x375 test photos from.")
    parser.add_argument("--json", action="store_true", help="Print the figures as JSON.")
    add_server_flags(parser)


def run(parsed: argparse.Namespace) -> int:
    sources = sorted(parsed.photos.glob("*.[jJ][pP]*[gG]")) if parsed.photos else probes.PHOTOS
    if not sources:
        raise ServiceError(Code.INVALID, f"{parsed.photos} holds no JPEG files")
    inputs: dict[str, Iterator[str | bytes]] = {"image": workload.photos(sources), "text": workload.prompts()}
    with connect(parsed) as client:
        info = client.info()
        timings = {kind: measure(client, inputs[kind], parsed.seconds) for kind in info.towers}
    if parsed.json:
        print(json.dumps({"model": info.model, **{kind: asdict(each) for kind, each in timings.items()}}))
        return 0
    print(info.model)
    for kind, each in timings.items():
        print(
            f"{each.per_second:10.1f} {kind}s/s over {each.items:,}; one alone takes {each.lone_median_ms:.1f} ms"
        )
    return 0


def measure(client: "Session", inputs: Iterator[str | bytes], seconds: float) -> Timing:
    warm_up = list(islice(inputs, _WARM_UP_ITEMS))
    rough_rate = len(warm_up) / _seconds(client, warm_up)
    lone = [_seconds(client, [item]) for item in list(islice(inputs, _LONE_CALLS))]
    items = list(islice(inputs, min(_MOST_ITEMS, max(_WARM_UP_ITEMS, round(rough_rate * seconds)))))
    return Timing(len(items), len(items) / _seconds(client, items), 1000 * statistics.median(lone))


def _seconds(client: "Session", items: Sequence[str | bytes]) -> float:
    start = time.perf_counter()
    client.encode(items)
    return time.perf_counter() - start
