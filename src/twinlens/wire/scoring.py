"""Scores of candidates against a query, from unit vectors."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

# The ceiling that CLIP's training puts on the scale, and where OpenAI's and LAION's models end up.
DEFAULT_SCALE = 100.0


@dataclass(frozen=True)
class Scores:
    cosine: NDArray[np.float64]
    softmax: NDArray[np.float64]
    # None for a model that was not trained with a sigmoid loss.
    sigmoid: NDArray[np.float64] | None

    @property
    def best_first(self) -> list[int]:
        """By cosine, since the others round to equal values at their extremes. Ties keep their order."""
        return np.argsort(-self.cosine, kind="stable").tolist()


def score(cosines: ArrayLike, logit_scale: float | None, logit_bias: float | None) -> Scores:
    cosine = np.clip(np.asarray(cosines, np.float64), -1, 1)
    logits = cosine * (DEFAULT_SCALE if logit_scale is None else logit_scale)
    weights = np.exp(logits - logits.max(initial=-np.inf))
    sigmoid = None if logit_bias is None else np.exp(-np.logaddexp(0, -(logits + logit_bias)))
    return Scores(cosine, weights / weights.sum(), sigmoid)
