"""Resolves `auto` and `cpu` to the fastest back end and precision that agree with fp32 on this machine."""

import logging
import math
import time
from collections.abc import Mapping
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from twinlens.backends import AUTOMATIC, BackendSpec, load_runtime, parse_backend
from twinlens.backends.base import HasVariants
from twinlens.backends.devices import Kind
from twinlens.backends.machine import describe_machine, has_device
from twinlens.inference.encoder import Choice, Encoder
from twinlens.model import Model, cache
from twinlens.model.failure import as_setup_error
from twinlens.model.spec import TOWERS, Precision, Tower
from twinlens.wire.errors import Code, ServiceError

__all__ = ["AUTOMATIC", "Choice", "choose"]

log = logging.getLogger(__name__)

# To fp32, on the probes. The least is well above what is served, since unseen inputs have a longer tail.
MEAN_PROBE_COSINE, LEAST_PROBE_COSINE = 0.999, 0.997
# A less exact way must take at most this share of the time. A smaller gain may be noise.
_WORTHWHILE = 0.95
# On a processor. The most that has been measured is 4.2, with AMX.
_MOST_GAIN_OVER_FP32 = 8
_LASTING_CAUSES = (ModuleNotFoundError, NotImplementedError)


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
    specs = [parse_backend(spec) for spec in AUTOMATIC.get(backend, [backend])]
    if backend in AUTOMATIC:
        specs = [spec for spec in specs if not spec.is_precompiled or has_device(spec.kind)]
    file = _result_file(model, specs, precision, sorted(towers), dict(options or {}))
    stored, is_final = _recall(file)
    if stored and is_final:
        return stored

    # Replicas that measured together would disturb each other.
    turn = cache.locked(file) if cache.is_writable(model.folder) else nullcontext()
    with turn, model.using_graphs() as model:
        choice, is_final = _Contest(model, precision, threads, towers, options or {}).run(specs)
        if (choice, is_final) != _recall(file):
            for tower in towers:
                # This also leaves the compiled tower in the cache, which may be read-only from here on.
                encoder = Encoder.open(model, choice, threads=1, towers=(tower,), options=options)
                with closing(encoder), as_setup_error(f"{encoder.description} cannot run its largest batch"):
                    encoder.verify(tower)
            record = [str(choice.backend), choice.precisions, choice.variants, choice.passed_over]
            if cache.is_writable(model.folder):
                cache.remember(file, [*record, str(choice.text_backend or ""), is_final])
        return choice


def _result_file(model: Model, specs: list[BackendSpec], *request: object) -> Path:
    return model.folder / "choices" / cache.digest(list(map(str, specs)), describe_machine(specs), *request)


def _recall(file: Path) -> tuple[Choice | None, bool]:
    """The remembered choice, and whether it is final."""
    if not (stored := cache.recall(file)):
        return None, False
    # twinlens 0.1 kept only the first three.
    backend, precisions, variants, passed_over, text, is_final = stored + [[], "", True][len(stored) - 3 :]
    text_backend = parse_backend(text) if text else None
    return Choice(parse_backend(backend), precisions, variants, tuple(passed_over), text_backend), is_final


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
    # Why each back end, or one of its towers, could not be used.
    failures: dict[BackendSpec, ServiceError] = field(default_factory=dict)

    def run(self, specs: list[BackendSpec]) -> tuple[Choice, bool]:
        """The choice, and whether it is final: a device that failed is worth trying at the next start."""
        if len(specs) == 1 and len(ways := self._ways(specs[0])) == 1:
            return _choice(dict.fromkeys(self.towers, (specs[0], ways[0]))), True
        boards = [spec for spec in specs if spec.is_precompiled and len(specs) > 1]
        placed = {tower: found for tower in self.towers if (found := self._on_a_board(boards, tower))}
        if rest := [tower for tower in self.towers if tower not in placed]:
            placed |= self._fastest([spec for spec in specs if spec not in boards], rest)
        unused = [error for spec, error in self.failures.items() if has_device(spec.kind)]
        is_final = all(isinstance(error.__cause__, _LASTING_CAUSES) for error in unused)
        return _choice(placed, tuple(map(str, unused))), is_final

    def _on_a_board(self, specs: list[BackendSpec], tower: Tower) -> tuple[BackendSpec, _Way] | None:
        """The first that agrees. Whatever its speed, it leaves a small processor free for decoding."""
        for spec in specs:
            try:
                if tower == "image" or spec.kind is not Kind.MALI:
                    return spec, self._best(spec, tower, must_agree=True).way
            except ServiceError as error:
                self.failures.setdefault(spec, error)
        return None

    def _fastest(
        self, specs: list[BackendSpec], towers: list[Tower]
    ) -> dict[Tower, tuple[BackendSpec, _Way]]:
        """One back end for all of these towers, since a second runtime costs memory."""
        entries: dict[BackendSpec, dict[Tower, _Result]] = {}
        failures: dict[BackendSpec, ServiceError] = {}
        for spec in specs:
            if spec.shares_processor and self._outruns_the_processor(entries, towers[0]):
                break
            try:
                entries[spec] = {tower: self._best(spec, tower) for tower in towers}
            except ServiceError as error:
                failures[spec] = error
        if not entries:
            raise failures[specs[-1]]
        working = {spec.kind for spec in entries}
        self.failures.update((spec, error) for spec, error in failures.items() if spec.kind not in working)

        def cost(spec: BackendSpec) -> tuple[int, float]:
            results = entries[spec].values()
            return sum(not r.agrees for r in results), math.prod(r.seconds for r in results)

        winner = min(entries, key=cost)
        if cost(winner)[0]:
            log.warning("%s in %s strays from fp32 further than auto would allow", winner, self.precision)
        return {tower: (winner, result.way) for tower, result in entries[winner].items()}

    def _outruns_the_processor(self, entries: dict[BackendSpec, dict[Tower, _Result]], tower: Tower) -> bool:
        """Whether a GPU that agrees is so far ahead of one quick trial in fp32 that the others are pointless."""
        seconds = [
            results[tower].seconds
            for spec, results in entries.items()
            if not spec.shares_processor and all(result.agrees for result in results.values())
        ]
        with suppress(ServiceError):
            plain = partial(replace(self, precision="fp32")._best, parse_backend("onnxruntime:cpu"), tower)
            return bool(seconds) and min(seconds) * _MOST_GAIN_OVER_FP32 < plain().seconds
        return False

    def _ways(self, spec: BackendSpec) -> list[_Way]:
        """The most exact first."""
        with as_setup_error(f"{spec} cannot be used"):
            runtime = load_runtime(spec.runtime)
            if self.precision not in ("auto", *(offered := runtime.check(spec))):
                raise NotImplementedError(
                    f"it does not run {self.precision} here: use auto, {', '.join(offered)}"
                )
        return [
            _Way(precision, variant)
            for precision in offered
            if self.precision in ("auto", precision)
            for variant in (runtime.variants(spec, precision) if isinstance(runtime, HasVariants) else [""])
        ]

    def _best(self, spec: BackendSpec, tower: Tower, *, must_agree: bool = False) -> _Result:
        """Remembered by itself, so that a start with one tower and a start with both share their trials."""
        file = _result_file(self.model, [spec], self.precision, tower, dict(self.options))
        if (stored := cache.recall(file)) and (stored[2] or not must_agree):
            return _Result(_Way(*stored[0]), *stored[1:])
        best: _Result | None = None
        failures: dict[Precision, ServiceError] = {}
        for way in self._ways(spec):
            if spec.kind is Kind.CUDA and best and best.agrees and (best.way[0], way[0]) == ("fp16", "bf16"):
                continue  # as fast there, and less exact
            try:
                result = self._measure(spec, tower, way, best.seconds if best and best.agrees else math.inf)
            except ServiceError as error:
                if isinstance(error.__cause__, OSError) and cache.is_writable(self.model.folder):
                    raise  # a full disk must not leave a slow choice remembered
                failures[way.precision] = error
                continue
            if not best or (result.agrees, -result.seconds) > (best.agrees, -_WORTHWHILE * best.seconds):
                best = result
        if not best:
            raise next(iter(failures.values()))
        if must_agree and not best.agrees:
            raise ServiceError(
                Code.SETUP, f"{spec}'s {tower} vectors stray from fp32 further than auto allows"
            )
        for precision, failure in failures.items():
            log.info("Passing over %s for %ss: %s", precision, tower, failure)
        if cache.is_writable(self.model.folder):
            cache.remember(file, best)
        return best

    def _measure(self, spec: BackendSpec, tower: Tower, way: _Way, to_beat: float) -> _Result:
        # One thread's processor time holds steady on a busy machine, where the clock on the wall does not.
        on_cpu = spec.shares_processor
        clock, threads = (time.process_time, 1) if on_cpu else (time.perf_counter, self.threads)
        inputs, expected = self.model.reference(tower)
        choice = _choice({tower: (spec, way)})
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
        return _Result(way, seconds, bool(mean >= MEAN_PROBE_COSINE and least >= LEAST_PROBE_COSINE))


def _choice(placed: Mapping[Tower, tuple[BackendSpec, _Way]], passed_over: tuple[str, ...] = ()) -> Choice:
    first, *others = dict.fromkeys(placed[tower][0] for tower in TOWERS if tower in placed)
    precisions = {tower: way.precision for tower, (_, way) in placed.items()}
    variants = {tower: way.variant for tower, (_, way) in placed.items()}
    return Choice(first, precisions, variants, passed_over, *others)
