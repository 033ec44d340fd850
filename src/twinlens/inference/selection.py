"""Resolves `auto` to the fastest back end and precision that agree with fp32 on this machine."""

import logging
import math
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from twinlens.backends import RUNTIMES, BackendSpec, load_runtime, parse_backend
from twinlens.backends.base import HasVariants
from twinlens.backends.machine import describe_machine
from twinlens.inference.encoder import Choice, Encoder
from twinlens.model import Model, cache
from twinlens.model.failure import as_setup_error
from twinlens.model.spec import TOWERS, Precision, Tower
from twinlens.wire.errors import Code, ServiceError

__all__ = ["Choice", "choose"]

log = logging.getLogger(__name__)

# TensorRT, CoreML and NPUs take minutes to compile or need files of their own, so they must be asked for.
AUTO_BACKENDS = ("torch:cuda:0", "onnxruntime:cuda:0", "openvino:GPU", "openvino:CPU", "onnxruntime:cpu")
# On the probes. The least is well above what is promised, since unseen inputs have a longer tail.
MEAN_AGREEMENT, LEAST_AGREEMENT = 0.999, 0.997
# A less exact way must take at most this share of the time. A smaller gain may be noise.
_WORTHWHILE = 0.95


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
    note = _note(model, specs, precision, sorted(towers), dict(options or {}))
    if choice := _recall(note):
        return choice

    contest = _Contest(model, precision, threads, towers, options or {})
    if not cache.is_writable(model.folder):
        return contest.run(specs)
    with cache.locked(note):  # replicas that measured together would disturb each other
        if choice := _recall(note):
            return choice
        choice = contest.run(specs)
        # Leaves the compiled towers in the cache, which may be read-only from here on.
        Encoder.open(model, choice, threads=1, towers=towers, options=options).close()
        cache.remember(note, [str(choice.backend), choice.precisions, choice.variants])
        return choice


def _note(model: Model, specs: list[BackendSpec], *request: object) -> Path:
    machine = describe_machine({package for spec in specs for package in RUNTIMES[spec.runtime].packages})
    return model.folder / "choices" / cache.digest(list(map(str, specs)), machine, *request)


def _recall(note: Path) -> Choice | None:
    stored = cache.recall(note)
    return Choice(parse_backend(stored[0]), *stored[1:]) if stored else None


class _Way(NamedTuple):
    precision: Precision
    variant: str


class _Result(NamedTuple):
    way: _Way
    # For one item, at full load.
    seconds: float
    agrees: bool


@dataclass(frozen=True)
class _Contest:
    model: Model
    precision: Precision | Literal["auto"]
    threads: int
    towers: tuple[Tower, ...]
    options: Mapping[str, str]

    def run(self, specs: list[BackendSpec]) -> Choice:
        entries: dict[BackendSpec, dict[Tower, _Result]] = {}
        for spec in specs:
            try:
                ways = self._ways(spec)
                if len(specs) == len(ways) == 1:
                    return _choice(spec, dict.fromkeys(self.towers, ways[0]))
                entries[spec] = {tower: self._best(spec, tower, ways) for tower in self.towers}
            except ServiceError as error:
                log.debug("Passing over %s: %s", spec, error)
                failure = error
        if not entries:
            raise failure

        def cost(spec: BackendSpec) -> tuple[int, float]:
            results = entries[spec].values()
            return sum(not r.agrees for r in results), math.prod(r.seconds for r in results)

        winner = min(entries, key=cost)
        if cost(winner)[0]:
            log.warning("%s in %s strays from fp32 further than auto would allow", winner, self.precision)
        return _choice(winner, {tower: result.way for tower, result in entries[winner].items()})

    def _ways(self, spec: BackendSpec) -> list[_Way]:
        """The most exact first."""
        with as_setup_error(f"{spec} cannot be used"):
            runtime = load_runtime(spec.runtime)
            runtime.check(spec.device)
            offered = runtime.precisions(spec.device)
        if self.precision not in ("auto", *offered):
            message = f"{spec} does not run {self.precision} here: use auto, {', '.join(offered)}"
            raise ServiceError(Code.SETUP, message)
        return [
            _Way(precision, variant)
            for precision in offered
            if self.precision in ("auto", precision)
            for variant in (
                runtime.variants(spec.device, precision) if isinstance(runtime, HasVariants) else [""]
            )
        ]

    def _best(self, spec: BackendSpec, tower: Tower, ways: list[_Way]) -> _Result:
        """Remembered by itself, so that a start with one tower and a start with both share their trials."""
        note = _note(self.model, [spec], self.precision, tower, dict(self.options))
        if stored := cache.recall(note):
            return _Result(_Way(*stored[0]), *stored[1:])
        best = self._try_each(spec, tower, ways)
        if cache.is_writable(self.model.folder):
            cache.remember(note, best)
        return best

    def _try_each(self, spec: BackendSpec, tower: Tower, ways: list[_Way]) -> _Result:
        best: _Result | None = None
        failures: dict[Precision, ServiceError] = {}
        for way in ways:
            try:
                result = self._measure(spec, tower, way, best.seconds if best and best.agrees else math.inf)
            except ServiceError as error:
                if isinstance(error.__cause__, OSError) and cache.is_writable(self.model.folder):
                    raise  # a full disk must not leave a slow choice remembered
                failures[way.precision] = error
                continue
            if not best or (not result.agrees, result.seconds) < (
                not best.agrees,
                _WORTHWHILE * best.seconds,
            ):
                best = result
        if not best:
            raise next(iter(failures.values()))
        for precision, failure in failures.items():
            log.info("Passing over %s for %ss: %s", precision, tower, failure)
        return best

    def _measure(self, spec: BackendSpec, tower: Tower, way: _Way, to_beat: float) -> _Result:
        # One thread's processor time holds steady on a busy machine, where the clock on the wall does not.
        on_cpu = spec.device.lower() == "cpu"
        clock, threads = (time.process_time, 1) if on_cpu else (time.perf_counter, self.threads)
        inputs, expected = self.model.reference(tower)
        choice = _choice(spec, {tower: way})
        opened = Encoder.open(
            self.model, choice, threads=threads, towers=(tower,), options=self.options, trial=True
        )
        with closing(opened) as encoder:
            size, seconds, cosines = encoder.batch_size(tower), math.inf, np.full(len(inputs), np.nan)
            for run in range(max(2, math.ceil(len(inputs) / size))):
                items = np.arange(run * size, (run + 1) * size) % len(inputs)
                start = clock()
                vectors = encoder.encode(tower, inputs[items])
                seconds = min(seconds, (clock() - start) / size / (self.threads if on_cpu else 1))
                cosines[items] = (vectors * expected[items]).sum(axis=1)
                if run and (way.precision == "fp32" or seconds > 1.1 * to_beat):
                    break  # the other probes cannot change the outcome
        mean, least = np.nanmean(cosines), np.nanmin(cosines)
        name = " ".join(filter(None, (str(spec), *way)))
        log.info("Trying %s on %ss: about %.1f a second, cosine %.4f to fp32", name, tower, 1 / seconds, mean)
        return _Result(way, seconds, bool(mean >= MEAN_AGREEMENT and least >= LEAST_AGREEMENT))


def _choice(spec: BackendSpec, ways: Mapping[Tower, _Way]) -> Choice:
    precisions = {tower: way.precision for tower, way in ways.items()}
    return Choice(spec, precisions, {tower: way.variant for tower, way in ways.items()})
