"""Resolves `auto` to the fastest back end and precision that agree with fp32 on this machine."""

import logging
import math
import os
import platform
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

from twinlens.backends import RUNTIMES, BackendSpec, load_runtime, parse_backend
from twinlens.encoder import Choice, Encoder
from twinlens.errors import Code, ServiceError
from twinlens.model import Model, cache
from twinlens.model.failure import as_setup_error
from twinlens.model.spec import TOWERS, Precision, Tower

__all__ = ["Choice", "choose"]

log = logging.getLogger(__name__)

# TensorRT, CoreML and NPUs take minutes to compile or need files of their own, so they must be asked for.
AUTO_BACKENDS = ("onnxruntime:cuda:0", "torch:cuda:0", "openvino:GPU", "openvino:CPU", "onnxruntime:cpu")
# On the probes. The least is well above what is promised, since unseen inputs have a longer tail.
MEAN_AGREEMENT, LEAST_AGREEMENT = 0.999, 0.997
_TIMED_RUNS = 3


def choose(
    model: Model,
    backend: str = "auto",
    precision: Precision | Literal["auto"] = "auto",
    *,
    threads: int,
    towers: tuple[Tower, ...] = TOWERS,
    options: Mapping[str, str] | None = None,
) -> Choice:
    """Measure once for each model, machine and request, and remember the answer in the cache."""
    specs = [parse_backend(spec) for spec in (AUTO_BACKENDS if backend == "auto" else [backend])]
    key = cache.digest(list(map(str, specs)), precision, sorted(towers), dict(options or {}), _machine(specs))
    note = model.folder / "choices" / key
    if choice := _recall(note):
        return choice

    contest = _Contest(model, precision, threads, towers, options or {})
    if not cache.is_writable(model.folder):
        return contest.run(specs)
    with cache.locked(note):  # replicas that measured together would disturb each other
        if choice := _recall(note):
            return choice
        choice = contest.run(specs)
        cache.remember(note, {"backend": str(choice.backend), "precisions": choice.precisions})
        return choice


def _recall(note: Path) -> Choice | None:
    stored = cache.recall(note)
    return Choice(parse_backend(stored["backend"]), stored["precisions"]) if stored else None


def _machine(specs: list[BackendSpec]) -> list[object]:
    """All that decides speed and rounding, found without loading a runtime."""
    facts: list[object] = [platform.system(), platform.machine()]
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        first_core = iter(lines.readline, "\n")
        facts += [
            line for line in first_core if line.startswith(("model name", "flags", "Features", "CPU part"))
        ]
    facts += sorted(
        str(node) for pattern in ("nvidia[0-9]*", "dri/render*") for node in Path("/dev").glob(pattern)
    )
    facts += sorted(path.read_text() for path in Path("/sys/class/drm").glob("renderD*/device/device"))
    facts += [os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "ONEDNN_MAX_CPU_ISA")]
    for package in sorted({package for spec in specs for package in RUNTIMES[spec.runtime].packages}):
        with suppress(metadata.PackageNotFoundError):
            facts.append((package, metadata.version(package)))
    return facts


@dataclass(frozen=True)
class _Contest:
    model: Model
    precision: Precision | Literal["auto"]
    threads: int
    towers: tuple[Tower, ...]
    options: Mapping[str, str]

    def run(self, specs: list[BackendSpec]) -> Choice:
        results: list[tuple[float, Choice]] = []
        for spec in specs:
            try:
                precisions = self._precisions(spec)
                if len(specs) == len(precisions) == 1:
                    return Choice(spec, dict.fromkeys(self.towers, precisions[0]))
                best = {tower: self._fastest(spec, tower, precisions) for tower in self.towers}
            except ServiceError as error:
                log.debug("Passing over %s: %s", spec, error)
                failure = error
                continue
            seconds = math.prod(seconds for seconds, _ in best.values())
            results.append((seconds, Choice(spec, {tower: best[tower][1] for tower in self.towers})))
        if not results:
            raise failure
        return min(results, key=lambda result: result[0])[1]

    def _precisions(self, spec: BackendSpec) -> tuple[Precision, ...]:
        with as_setup_error(f"{spec} cannot be used"):
            runtime = load_runtime(spec.runtime)
            runtime.check(spec.device)
            offered = runtime.precisions(spec.device)
        if self.precision == "auto":
            return offered
        if self.precision not in offered:
            raise ServiceError(
                Code.SETUP, f"{spec} does not run {self.precision} here: use auto, {', '.join(offered)}"
            )
        return (self.precision,)

    def _fastest(
        self, spec: BackendSpec, tower: Tower, precisions: tuple[Precision, ...]
    ) -> tuple[float, Precision]:
        results = []
        for precision in precisions:
            try:
                results.append((self._measure(spec, tower, precision), precision))
            except ServiceError as error:
                log.info("Passing over %s for %ss: %s", precision, tower, error)
                failure = error
        if not results:
            raise failure
        return min(results)

    def _measure(self, spec: BackendSpec, tower: Tower, precision: Precision) -> float:
        """Seconds an item at full load. Raises unless the vectors agree."""
        import numpy as np

        # One thread's processor time holds steady on a busy machine, where the clock on the wall does not.
        on_cpu = spec.device.lower() == "cpu"
        clock, threads = (time.process_time, 1) if on_cpu else (time.perf_counter, self.threads)
        choice, reference = Choice(spec, {tower: precision}), self.model.reference(tower)
        opened = Encoder.open(
            self.model, choice, threads=threads, towers=(tower,), options=self.options, trial=True
        )
        with closing(opened) as encoder:
            cosines = (encoder.encode(tower, reference.inputs) * reference.vectors).sum(axis=1)
            if self.precision == "auto" and (
                cosines.mean() < MEAN_AGREEMENT or cosines.min() < LEAST_AGREEMENT
            ):
                raise ServiceError(
                    Code.SETUP,
                    f"{encoder.description} strays from fp32 "
                    f"(mean cosine {cosines.mean():.4f}, least {cosines.min():.4f})",
                )
            batch = np.resize(reference.inputs, (encoder.batch_size(tower), *reference.inputs.shape[1:]))
            runs = []
            for _ in range(_TIMED_RUNS):
                start = clock()
                encoder.encode(tower, batch)
                runs.append(clock() - start)
            seconds = min(runs) / len(batch) / (self.threads if on_cpu else 1)
            log.info("%s: %.1f %ss/s, cosine %.4f", encoder.description, 1 / seconds, tower, cosines.mean())
        return seconds
