"""What the client gives back."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..wire.arrays import read_array
from ..wire.errors import ServiceError
from ..wire.messages import Doc
from ..wire.requests import SCORE_NAMES, error_of, was_cut
from ..wire.scoring import score
from .batches import Batches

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
    # None for two images or two texts.
    sigmoid: float | None
    candidate: Any = field(default=None, repr=False, compare=False)


class Reply(NamedTuple):
    """The answer of a Flow's own endpoint."""

    # Each has id, tags, scores and matches, and a text, an image and a vector where it has one.
    documents: list[dict[str, Any]]
    # What each executor returned, by its name.
    results: dict[str, Any]


class ItemErrors(ServiceError):
    """Some items were bad. This carries their errors, and the results of all the others."""

    def __init__(
        self,
        errors: dict[int, ServiceError],
        vectors: dict[int, Vector] | None = None,
        matches: list[Match] | None = None,
        reply: Reply | None = None,
        labelled: dict[int, Any] | None = None,
        results: dict[int, Any] | None = None,
    ) -> None:
        index, first = next(iter(errors.items()))
        more = f" (and {len(errors) - 1} more bad items)" if len(errors) > 1 else ""
        super().__init__(first.code, f"item {index}: {first}{more}")
        self.errors = errors
        self.vectors = vectors or {}
        self.matches = matches or []
        self.reply = reply
        self.labelled = labelled or {}
        self.results = results or {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.errors, self.vectors, self.matches, self.reply, self.labelled, self.results)


class TruncationWarning(UserWarning):
    """A text outran the model's context, and only its start was read."""


class Scored(NamedTuple):
    position: int
    cosine: float
    error: ServiceError | None
    truncated: bool


def as_scored(doc: Doc) -> Scored:
    return Scored(int(doc.id), doc.scores[SCORE_NAMES["cosine"]].value, error_of(doc), was_cut(doc))


def as_embedding(doc: Doc) -> Embedding:
    return Embedding(int(doc.id), vector_of(doc), error_of(doc), was_cut(doc))


def vector_of(doc: Doc) -> Vector | None:
    return read_array(doc.embedding).copy() if doc.HasField("embedding") else None


def to_vectors(embeddings: list[Embedding], batches: Batches) -> Vector:
    warn_of_cuts([each.index for each in embeddings if each.truncated])
    vectors = {each.index: each.vector for each in embeddings if each.vector is not None}
    if errors := {each.index: each.error for each in embeddings if each.error}:
        raise ItemErrors(errors, vectors=vectors)
    if not vectors:
        return np.empty((0, batches.info.dimensions), np.float32)
    return vectors[0] if batches.is_one else np.stack(list(vectors.values()))


def to_matches(docs: list[Scored], batches: Batches, top_k: int | None) -> list[Match]:
    warn_of_cuts([doc.position for doc in docs if doc.truncated])
    matches = []
    if good := [doc for doc in docs if doc.error is None]:
        # Scored again here, since the softmax is over the candidates of all the requests.
        info = batches.info
        scores = score([doc.cosine for doc in good], info.logit_scale, batches.bias(info.logit_bias))
        for place in scores.best_first[:top_k]:
            index, cosine, *_ = good[place]
            sigmoid = None if scores.sigmoid is None else float(scores.sigmoid[place])
            candidate = batches.items[index] if isinstance(batches.items, Sequence) else None
            matches.append(Match(index, float(scores.softmax[place]), cosine, sigmoid, candidate))
    if errors := {doc.position: doc.error for doc in docs if doc.error}:
        raise ItemErrors(errors, matches=matches)
    return matches


def warn_of_cuts(indices: list[int]) -> None:
    if indices:
        message = f"{len(indices)} text(s) outran the model's context and were cut, the first being item {indices[0]}"
        warnings.warn(message, TruncationWarning, stacklevel=4)
