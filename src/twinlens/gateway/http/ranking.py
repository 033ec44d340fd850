"""Cohere's and Jina's rerank, and our own /rank, which gives every score."""

import time
from typing import Any, NotRequired

from pydantic import PositiveInt
from typing_extensions import TypedDict

from twinlens.gateway.http.bodies import Body, Upload
from twinlens.gateway.http.items import (
    Item,
    Items,
    ModelRequest,
    raise_if_failed,
    start_request,
    to_doc,
    to_docs,
)
from twinlens.gateway.http.replies import Shape
from twinlens.gateway.service import Service
from twinlens.wire.errors import Code
from twinlens.wire.messages import RANK, Doc
from twinlens.wire.requests import SCORE_NAMES, add_docs, docs_of, error_of, was_cut


class RankRequest(ModelRequest):
    query: Item
    """A text or an image."""
    candidates: Items
    """Texts and images. In a form, repeat the field."""
    top_k: PositiveInt | None = None
    """How many results to keep."""


class RerankRequest(ModelRequest):
    query: Item
    """A text or an image."""
    documents: Items
    """Texts and images."""
    top_n: PositiveInt | None = None
    """How many results to keep."""
    return_documents: bool | None = None
    """Repeat each text in its result. By default /v1 does and /v2 does not."""


class Match(Shape):
    index: int
    name: str | None
    """The text, or the name of the uploaded file."""
    score: float
    """The softmax over all the good candidates."""
    cosine: float
    sigmoid: float | None
    """The chance that an image and a text belong together, for models trained to give one."""
    truncated: bool
    """The text outran the model's context, and only its start was read."""


class BadCandidate(Shape):
    index: int
    name: str | None
    code: Code
    message: str


class Ranking(Shape):
    model: str
    fingerprint: str
    query_truncated: bool
    """The query outran the model's context, and only its start was read."""


class RankReply(Ranking):
    results: list[Match]
    """Best first."""
    errors: list[BadCandidate]
    """The candidates that could not be ranked."""
    devices: list[str]
    seconds: float
    """Time in the server, once the body was read."""


class Reranked(TypedDict):
    index: int
    relevance_score: float
    truncated: bool
    document: NotRequired[dict[str, str]]


class RerankReply(Ranking):
    results: list[Reranked]
    """Best first. Scores are from 0 to 1, and do not depend on the other documents."""


async def rank(service: Service, body: Body) -> RankReply:
    started, asked = time.perf_counter(), body.to(RankRequest)
    query, matches = await _ranked(service, body, asked, asked.candidates, "candidates")
    results, errors = [], []
    for index, match in matches.items():
        candidate = asked.candidates[index]
        name = candidate.name if isinstance(candidate, Upload) else match.text or None
        if error := error_of(match):
            errors.append(BadCandidate(index=index, name=name, code=error.code, message=error.message))
        else:
            scores = _scores(match)
            results.append(
                Match(
                    index=index,
                    name=name,
                    score=scores["softmax"],
                    cosine=scores["cosine"],
                    sigmoid=scores.get("sigmoid"),
                    truncated=was_cut(match),
                )
            )
    return RankReply(
        **_heading(service, query),
        results=results[: asked.top_k],
        errors=errors,
        devices=service.devices,
        seconds=round(time.perf_counter() - started, 4),
    )


async def rerank(service: Service, body: Body, *, return_documents: bool) -> RerankReply:
    asked = body.to(RerankRequest)
    if asked.return_documents is not None:
        return_documents = asked.return_documents
    query, matches = await _ranked(service, body, asked, asked.documents, "documents")
    results = []
    for index, match in matches.items():
        raise_if_failed(match)
        result = Reranked(index=index, relevance_score=_relevance(query, match), truncated=was_cut(match))
        if return_documents:
            result["document"] = {"text": match.text}
        results.append(result)
    # The sort is stable, so scores that have saturated stay in the order of their cosines.
    results.sort(key=lambda result: -result["relevance_score"])
    return RerankReply(**_heading(service, query), results=results[: asked.top_n])


async def _ranked(
    service: Service, body: Body, asked: RankRequest | RerankRequest, candidates: list[Any], field: str
) -> tuple[Doc, dict[int, Doc]]:
    """The query, and its matches by their index in the request, best first. A bad query fails the call."""
    request = start_request(service, RANK, asked)
    add_docs(docs_of(request), [to_doc(asked.query, "query")])
    matches = docs_of(request)[0].matches
    add_docs(matches, to_docs(service, candidates, field))
    index_of = {match.id: index for index, match in enumerate(matches)}
    [query] = docs_of(await service.call(request, body.size))
    raise_if_failed(query)
    return query, {index_of[match.id]: match for match in query.matches}


def _heading(service: Service, query: Doc) -> dict[str, Any]:
    info = service.info
    return {"model": info.model, "fingerprint": info.fingerprint, "query_truncated": was_cut(query)}


def _scores(match: Doc) -> dict[str, float]:
    return {kind: match.scores[name].value for kind, name in SCORE_NAMES.items() if name in match.scores}


def _relevance(query: Doc, match: Doc) -> float:
    """The sigmoid was trained on an image against a text. For two of a kind it is 1 whatever they are."""
    scores = _scores(match)
    if "sigmoid" in scores and bool(query.text) != bool(match.text):
        return scores["sigmoid"]
    return (1 + scores["cosine"]) / 2
