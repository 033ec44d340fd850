"""What the client gives back."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinlens.wire.errors import ServiceError

Vector = NDArray[np.float32]


@dataclass(frozen=True)
class Embedding:
    """The outcome for one item: a unit vector, or the reason why there is none."""

    index: int
    vector: Vector | None
    error: ServiceError | None = None
    # The text outran the model's context, and only its start was read.
    truncated: bool = False


@dataclass(frozen=True)
class Match:
    index: int
    # The softmax over all the candidates.
    score: float
    cosine: float
    # The chance that an image and a text belong together, for models trained to give one.
    sigmoid: float | None
    candidate: Any = field(default=None, repr=False, compare=False)


class ItemErrors(ServiceError):
    """Some items were bad. This carries their errors, and the results of all the others."""

    def __init__(
        self,
        errors: dict[int, ServiceError],
        vectors: dict[int, Vector] | None = None,
        matches: list[Match] | None = None,
    ) -> None:
        index, first = next(iter(errors.items()))
        more = f" (and {len(errors) - 1} more bad items)" if len(errors) > 1 else ""
        super().__init__(first.code, f"item {index}: {first}{more}")
        self.errors = errors
        self.vectors = vectors or {}
        self.matches = matches or []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.errors, self.vectors, self.matches)


class TruncationWarning(UserWarning):
    """A text outran the model's context, and only its start was read."""
