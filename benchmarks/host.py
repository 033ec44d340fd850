"""What each process spends on an item when the device takes no time: the limit that a GPU or many cores meet."""

import os
from itertools import cycle, islice
from typing import Any

import numpy as np
import psutil

from benchmarks.setup import Setup, seconds_taken
from twinlens import Client
from twinlens.executors import Encode
from twinlens.inference.batcher import Batcher
from twinlens.probes import workload

# As on a GPU.
BATCH, CONCURRENCY = 64, 2


class InstantEncode(Encode):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        stage: Any = self.stage
        vectors, sizes = (
            np.ones((BATCH, stage.spec.dimensions), np.float32),
            dict.fromkeys(stage._towers, BATCH),
        )
        for tower in stage._towers.values():
            tower.value.encode = lambda _, batch, alone: vectors
        stage._batcher = Batcher(sizes, CONCURRENCY)
        stage.status().update(batch=sizes, concurrency=CONCURRENCY)


def run(setup: Setup) -> list[dict[str, Any]]:
    inputs = {
        "500x375 JPEG": cycle(list(islice(workload.photos(setup.photos), 512))),
        "text": workload.prompts(),
    }
    rows = []
    with setup.server(setup.flow_with(InstantEncode)) as server, Client(server.grpc) as client:
        pids = {"client": os.getpid(), **server.pids}
        for name, items in inputs.items():
            rough = 512 / seconds_taken(client.encode, list(islice(items, 512)))
            work = list(islice(items, round(rough * setup.seconds)))
            before = processor_seconds(pids)
            rate = len(work) / seconds_taken(client.encode, work)
            spent = {key: seconds - before[key] for key, seconds in processor_seconds(pids).items()}
            costs = {f"{key}, ms": 1000 * seconds / len(work) for key, seconds in spent.items()}
            rows.append({"item": name, "a second": rate, **costs})
    return rows


def processor_seconds(pids: dict[str, int]) -> dict[str, float]:
    """By stage, over all its replicas."""
    totals: dict[str, float] = {}
    for name, pid in pids.items():
        stage, process = name.partition("/")[0], psutil.Process(pid)
        decoders = process.children() if stage == "preprocess" else []
        for key, each in [(stage, process), *(("decoders", decoder) for decoder in decoders)]:
            totals[key] = totals.get(key, 0) + sum(each.cpu_times()[:2])
    return totals
