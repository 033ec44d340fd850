"""The baseline: bare ONNX Runtime in fp32 on the torch-exported graph, with ready tensors and all cores."""

import io
import statistics
import time
from itertools import islice

import numpy as np
import onnxruntime

from benchmarks.setup import Setup, seconds_taken
from twinlens.probes import workload
from twinlens.system.cpus import usable_cpus

BATCH_SIZES = (1, 8, 32)


class Baseline:
    def __init__(self, setup: Setup, kind: str) -> None:
        folder = setup.folder("baseline")
        self.graph, inputs = folder / f"{kind}.onnx", folder / f"{kind}.npy"
        if not inputs.exists():
            from benchmarks.reference import Reference

            items = map(io.BytesIO, workload.photos(setup.photos)) if kind == "image" else workload.prompts()
            reference = Reference(setup.model)
            tensors = reference.tensors(kind, list(islice(items, max(BATCH_SIZES))))
            reference.export(kind, tensors[:2], self.graph)
            np.save(inputs, tensors.numpy())
        self._inputs = np.load(inputs)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = usable_cpus()
        # Left spinning after its turn, it would slow the server that is timed next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(self.graph, options, ["CPUExecutionProvider"])
        self._run(1)
        self.best_batch = max(BATCH_SIZES, key=lambda size: self._rate(size, 2))

    def per_second(self, seconds: float) -> float:
        return self._rate(self.best_batch, seconds)

    def lone_ms(self) -> float:
        return 1000 * statistics.median(seconds_taken(self._run, 1) for _ in range(15))

    def _rate(self, size: int, seconds: float) -> float:
        start, items = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            self._run(size)
            items += size
        return items / elapsed

    def _run(self, size: int) -> None:
        self._session.run(None, {self._session.get_inputs()[0].name: self._inputs[:size]})
