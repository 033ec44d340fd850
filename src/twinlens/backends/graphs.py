"""What the back ends that run a model's ONNX graphs have in common."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from twinlens.backends.base import Placement
from twinlens.backends.machine import describe_machine
from twinlens.model import Model, cache
from twinlens.model.spec import ModelSpec, Tower
from twinlens.wire.errors import ServiceError

# One item has too little work to share among more.
MOST_THREADS_PER_CALL = 16
# With this many tokens in a batch, a core spends its time on arithmetic, not on reading weights.
_TOKENS_PER_BATCH = 192
_SHORT_PROMPT = 12


def cpu_batch_sizes(spec: ModelSpec, tower: Tower) -> tuple[int, ...]:
    """Up to the smallest batch that runs at full speed, since a larger one only makes others wait."""
    if tower == "text":
        largest = math.ceil(
            2 * _TOKENS_PER_BATCH / (_SHORT_PROMPT if spec.text.trimmable else spec.text.context_length)
        )
    else:
        largest = math.ceil(_TOKENS_PER_BATCH / (spec.image.size // (spec.image.patch or 1)) ** 2)
    return tuple(range(1, min(largest, 32) + 1))


def own_options(runtime: str, options: Mapping[str, str]) -> dict[str, str]:
    """The `<runtime>.<key>` options, by key."""
    prefix = f"{runtime}."
    return {key.removeprefix(prefix): value for key, value in options.items() if key.startswith(prefix)}


def compiled_folder(model: Model, tower: Tower, placement: Placement) -> Path:
    """Where the cache keeps what a runtime has compiled for this tower on this machine."""
    spec = placement.spec
    how = spec.device, placement.precision, placement.variant, own_options(spec.runtime, placement.options)
    return model.folder / f"{tower}-{spec.runtime}-{cache.digest(how, describe_machine([spec]))}"


def compiled(
    model: Model, tower: Tower, placement: Placement, build: Callable[[Path], Any], driver: str = ""
) -> Path | None:
    """That folder, or one in it for each `driver`, once `build` has filled it. None where it cannot be kept."""
    folder = compiled_folder(model, tower, placement) / (driver and cache.digest(driver))
    try:
        return None if placement.trial else cache.ensure(folder, build)
    except ServiceError:
        return None
