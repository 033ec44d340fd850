"""Puts a request back in its shape with its vectors, and on /rank scores and sorts the matches."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from twinlens.model.spec import TOWERS
from twinlens.pipeline.access_paths import selected, slots
from twinlens.pipeline.items import NO_ITEM
from twinlens.pipeline.stages.base import Stage
from twinlens.system import metrics
from twinlens.system.long_work import run_aside_if_many
from twinlens.wire.arrays import read_array
from twinlens.wire.messages import RANK, Doc, Request
from twinlens.wire.requests import (
    ITEM_ERRORS,
    SCORE_NAMES,
    add_docs,
    clear_tags,
    docs_of,
    error_about,
    error_of,
    parameter,
    set_tags,
    tag_error,
    tags_of,
    write_results,
)
from twinlens.wire.scoring import pair_bias, score


class Rank(Stage):
    async def process(self, request: Request) -> None:
        await run_aside_if_many(len(read_array(docs_of(request)[0].tensor)), self._restore, request)

    def _restore(self, request: Request) -> None:
        envelope, *distinct = docs_of(request)
        items = [
            None if index == NO_ITEM else distinct[index] for index in read_array(envelope.tensor).tolist()
        ]
        request.ClearField("data")
        add_docs(docs_of(request), envelope.chunks)

        strict = not parameter(request, ITEM_ERRORS)
        pairs = [(item, doc) for item, doc in zip(items, slots(request), strict=True) if item is not None]
        write_results(request, tokens=sum(_copy_tags(item, doc, strict=strict) for item, doc in pairs))
        for tower in TOWERS:
            metrics.ITEMS.labels(tower).inc(sum(item.modality == tower for item in distinct))

        if request.header.exec_endpoint == RANK:
            self._rank_all(selected(request), iter(items), tags_of(envelope))
        else:
            for item, doc in pairs:
                _copy_vector(item, doc)

    def _rank_all(self, queries: list[Doc], items: Iterator[Doc], model: dict[str, Any]) -> None:
        # Sorting moves matches, and a match can itself be a query, so all are scored before any is sorted.
        for query in queries:
            own, *candidates = islice(items, 1 + len(query.matches))
            _copy_vector(own, query)
            self._score(query, own, candidates, model)
        for query in queries:
            query.matches.sort(key=_rank_key)

    def _score(self, query: Doc, own: Doc, candidates: list[Doc], model: dict[str, Any]) -> None:
        for match in query.matches:
            match.ClearField("embedding")
            for name in SCORE_NAMES.values():
                if name in match.scores:
                    del match.scores[name]
        good = [pair for pair in zip(query.matches, candidates, strict=True) if pair[1].HasField("embedding")]
        if not good or not own.HasField("embedding"):
            return
        vectors = np.stack([read_array(item.embedding) for _, item in good])
        bias = pair_bias(own.modality, {item.modality for _, item in good}, model["logit_bias"])
        scores = score(vectors @ read_array(own.embedding), model["logit_scale"], bias)
        for operation, name in SCORE_NAMES.items():
            if (values := getattr(scores, operation)) is not None:
                for (match, _), value in zip(good, values.tolist(), strict=True):
                    entry = match.scores[name]
                    entry.value, entry.op_name = value, operation


def _rank_key(match: Doc) -> float:
    """Best first, and failed matches last."""
    cosine = match.scores.get(SCORE_NAMES["cosine"])
    return np.inf if cosine is None else -cosine.value


def _copy_vector(item: Doc, doc: Doc) -> None:
    if item.HasField("embedding"):
        doc.embedding.CopyFrom(item.embedding)
    else:
        doc.ClearField("embedding")


def _copy_tags(item: Doc, doc: Doc, *, strict: bool) -> int:
    """Tell the document what happened to its item, and return the item's count of tokens."""
    clear_tags(doc)
    if not item.HasField("embedding") and (error := error_of(item)):
        if strict:
            raise error_about(doc, error.code, error.message)
        tag_error(doc, error)
    found = tags_of(item)
    if shown := {name: found[name] for name in ("truncated", "preview") if found.get(name)}:
        set_tags(doc, **shown)
    return int(found.get("tokens", 0))
