"""The best labels for an image, each label being the average of several prompts."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..wire.errors import Code, ServiceError
from ..wire.requests import ModelInfo
from ..wire.scoring import score
from .batches import BaseSession, Batches
from .items import Item, Items, Text, modality_of
from .results import Embedding, ItemErrors, Match, Vector

# CLIP's plain prompt, and the first two that its authors' forward selection took from their 80.
# There is no full stop, which SigLIP2 would read as part of the label.
TEMPLATES = ("a photo of a {}", "itap of a {}", "a bad photo of the {}")
TOP = 5
THRESHOLD = 1e-4
_PLACE = re.compile(r"\{(?:label)?\}")


class Labelled(NamedTuple):
    """The outcome for one image."""

    # None where no label fits.
    label: str | None
    # The best labels, whether or not they fit. Each one's `candidate` is the label.
    matches: list[Match]


class Labels:
    """Encode `prompts` and give their vectors to `average`. After that, `classify` any number of images."""

    def __init__(self, labels: Iterable[str], templates: Iterable[str], top_k: int | None, threshold: float):
        # A label that is given twice would share its score with itself.
        self._indices: dict[str, int] = {}
        for index, label in enumerate(_strings(labels, "label")):
            self._indices.setdefault(label, index)
        self._names = list(self._indices)
        templates = _strings([templates] if isinstance(templates, str) else templates, "template")
        for template in templates:
            if not _PLACE.search(template):
                raise ServiceError(Code.INVALID, f"the template {template!r} has no {{}} for the label")
        if (top_k is not None and top_k < 1) or not 0 <= threshold <= 1:
            raise ServiceError(Code.INVALID, "top_k is at least 1, and the threshold is from 0 to 1")
        self.prompts = [Text(name.join(_PLACE.split(each))) for name in self._names for each in templates]
        self._top_k, self._threshold = top_k, threshold

    def average(self, vectors: ArrayLike, info: ModelInfo) -> None:
        sums = np.reshape(vectors, (len(self._names), -1, info.dimensions)).sum(axis=1)
        self._vectors, self._info = sums / np.linalg.norm(sums, axis=1, keepdims=True), info

    def classify(self, image: Vector) -> Labelled:
        scores = score(self._vectors @ image, self._info.logit_scale, self._info.logit_bias)
        matches = []
        for at in scores.best_first[: self._top_k]:
            name, sigmoid = self._names[at], None if scores.sigmoid is None else float(scores.sigmoid[at])
            matches.append(
                Match(self._indices[name], float(scores.softmax[at]), float(scores.cosine[at]), sigmoid, name)
            )
        best = matches[0]
        fits = best.sigmoid is None or best.sigmoid >= self._threshold
        return Labelled(best.candidate if fits else None, matches)


class Labelling(Batches):
    """The images of one call, of which only the outcomes are kept."""

    def __init__(self, session: BaseSession, images: Items, show_progress: bool, labels: Labels) -> None:
        super().__init__(session, images, show_progress)
        self._labels = labels
        self._done: dict[int, Labelled] = {}
        self._errors: dict[int, ServiceError] = {}

    def add(self, item: Item) -> None:
        if modality_of(item) == "text":
            raise ServiceError(Code.INVALID, f"classify takes images, and {item!r:.40} is a text")
        super().add(item)

    def take(self, image: Embedding) -> None:
        if image.vector is not None:
            self._done[image.index] = self._labels.classify(image.vector)
        elif image.error:
            self._errors[image.index] = image.error

    def outcomes(self) -> list[Labelled]:
        if self._errors:
            raise ItemErrors(self._errors, labelled=self._done)
        return list(self._done.values())


def _strings(values: Iterable[str], noun: str) -> list[str]:
    found = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else []
    if not found or not all(isinstance(value, str) and value.strip() for value in found):
        raise ServiceError(
            Code.INVALID, f"give a list of at least one {noun}, each a string that is not blank"
        )
    return found
