"""Throughput, latency, memory and start-up through gRPC, taking turns with the baseline."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from itertools import islice
from typing import Any

from benchmarks.baseline import Baseline
from benchmarks.setup import Setup, memory_mb, seconds_taken
from twinlens import Client
from twinlens.cli.bench import measure
from twinlens.probes import workload

ROUNDS = 3
QUERY_PAUSE_SECONDS = 0.2


def run(setup: Setup) -> list[dict[str, Any]]:
    with setup.server():
        pass  # fills the cache
    start = time.perf_counter()
    with setup.server() as server, Client(server.grpc) as client:
        ready = time.perf_counter() - start
        inputs = {"image": workload.photos(setup.photos), "text": workload.prompts()}
        rates, rows = {}, []
        for kind, items in inputs.items():
            baseline = Baseline(setup, kind)
            rounds = [
                {"base_rate": baseline.per_second(setup.seconds), "base_ms": baseline.lone_ms()}
                | asdict(measure(client, items, setup.seconds))
                for _ in range(ROUNDS)
            ]
            median = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
            rates[kind] = median["per_second"]
            rows.append(row(f"{kind}s/s", median["per_second"], median["base_rate"]))
            rows.append(row(f"one {kind}, ms", median["lone_median_ms"], median["base_ms"]))
        del baseline

        backlog = list(islice(inputs["image"], round(2 * rates["image"] * setup.seconds)))
        with ThreadPoolExecutor(1) as thread:
            indexing, waits = thread.submit(client.encode, backlog), []
            while not indexing.done():
                time.sleep(QUERY_PAUSE_SECONDS)
                waits.append(seconds_taken(client.encode, next(inputs["text"])))
        p95 = statistics.quantiles(waits, n=20, method="inclusive")[-1]
        return [
            *rows,
            row("a text while images saturate, p95 ms", 1000 * p95),
            row("memory after all this, MB", memory_mb(server.process.pid)),
            row("start to ready, s", ready),
            row("device", "; ".join(server.devices)),
        ]


def row(figure: str, ours: Any, baseline: float | None = None) -> dict[str, Any]:
    return {"figure": figure, "twinlens": ours, "baseline": baseline, "ratio": baseline and ours / baseline}
