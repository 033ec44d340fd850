"""Scores of candidates against a query, from unit vectors."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .errors import Code, ServiceError

# The ceiling that CLIP's training puts on the scale, and where OpenAI's and LAION's models end up.
DEFAULT_SCALE = 100.0


@dataclass(frozen=True)
class Scores:
    cosine: NDArray[np.float64]
    softmax: NDArray[np.float64]
    # None for two of a kind, and for a model that was not trained with a sigmoid loss.
    sigmoid: NDArray[np.float64] | None

    @property
    def best_first(self) -> list[int]:
        """By cosine, since the others round to equal values at their extremes. Ties keep their order."""
        return np.argsort(-self.cosine, kind="stable").tolist()


def pair_bias(query_kind: str, candidate_kinds: Collection[str], logit_bias: float | None) -> float | None:
    """The bias to score with. A kind is "image" or "text", and candidates of both kinds are refused.

    A sigmoid is trained on an image against a text. For two of a kind it is 1 whatever they are.
    """
    if len(set(candidate_kinds)) > 1:
        raise ServiceError(
            Code.INVALID,
            "the candidates mix images and texts, whose scores are on different scales: rank each kind apart",
        )
    return None if query_kind in candidate_kinds else logit_bias


def score(cosines: ArrayLike, logit_scale: float | None, logit_bias: float | None) -> Scores:
    cosine = np.clip(np.asarray(cosines, np.float64), -1, 1)
    logits = cosine * (DEFAULT_SCALE if logit_scale is None else logit_scale)
    weights = np.exp(logits - logits.max(initial=-np.inf))
    sigmoid = None if logit_bias is None else np.exp(-np.logaddexp(0, -(logits + logit_bias)))
    return Scores(cosine, weights / weights.sum(), sigmoid)
