"""Cohere's, Jina's and Infinity's rerank, and our own /rank, which gives every score."""

import time
from typing import Any, NotRequired

from pydantic import PositiveInt
from typing_extensions import TypedDict

from twinlens.gateway.http import post
from twinlens.gateway.http.bodies import Upload
from twinlens.gateway.http.items import (
    Item,
    Items,
    ModelRequest,
    raise_if_failed,
    to_doc,
    to_docs,
)
from twinlens.gateway.http.replies import Shape
from twinlens.gateway.http.routes import Call, example, new_router
from twinlens.wire.errors import Code
from twinlens.wire.messages import RANK, Doc
from twinlens.wire.requests import SCORE_NAMES, add_docs, docs_of, error_of, was_cut

posted = new_router(posted=True)


class RankRequest(ModelRequest):
    query: Item
    """A text or an image."""
    candidates: Items
    """All texts, or all images. In a form, repeat the field."""
    top_k: PositiveInt | None = None
    """How many results to keep."""

    @classmethod
    def for_fields(cls, fields: dict[str, Any]) -> type[Shape]:
        """Jina's client reads /openapi.json, and sends its own form to any path that is named like its endpoint."""
        return post.PostRequest if "data" in fields else cls


class RerankRequest(ModelRequest):
    query: Item
    """A text or an image."""
    documents: Items
    """All texts, or all images."""
    top_n: PositiveInt | None = None
    """How many results to keep."""
    return_documents: bool | None = None
    """Repeat each text in its result. By default only /v1 does."""


class Match(Shape):
    index: int
    name: str | None
    """The text, or the name of the uploaded file."""
    score: float
    """The softmax over all the good candidates."""
    cosine: float
    sigmoid: float | None
    """The chance that an image and a text belong together, for models trained to give one. Null for two of a kind."""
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
    document: NotRequired[dict[str, str] | str]


class RerankReply(Ranking):
    results: list[Reranked]
    """Best first. Scores are from 0 to 1, and do not depend on the other documents."""


_LABELS = ["a cat", "a dog"]
_RERANK_EXAMPLE = example({"query": "a kitten", "documents": _LABELS, "top_n": 1})
_AS_A_FORM = {"multipart/form-data": {"schema": {"$ref": "#/components/schemas/RankRequest"}}}


@posted.post(
    RANK,
    summary="Every score of the candidates against a query, sent as JSON or as a form with files",
    openapi_extra=example({"query": "a kitten", "candidates": _LABELS}, **_AS_A_FORM),
    response_model=RankReply,
)
async def rank(asked: RankRequest, call: Call) -> RankReply | post.PostReply:
    if isinstance(asked, post.PostRequest):
        return await post.post_to(asked, call, RANK)
    started = time.perf_counter()
    heading, matches = await _ranked(call, asked, asked.candidates, "candidates")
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
        **heading,
        results=results[: asked.top_k],
        errors=errors,
        devices=call.service.pipeline(asked.model).devices,
        seconds=round(time.perf_counter() - started, 4),
    )


@posted.post("/v1/rerank", summary="Rerank, in Jina's and Cohere's v1 format", openapi_extra=_RERANK_EXAMPLE)
async def rerank_v1(asked: RerankRequest, call: Call) -> RerankReply:
    return await _rerank(asked, call, return_documents=asked.return_documents is not False)


@posted.post("/v2/rerank", summary="Rerank, in Cohere's v2 format", openapi_extra=_RERANK_EXAMPLE)
async def rerank_v2(asked: RerankRequest, call: Call) -> RerankReply:
    return await _rerank(asked, call, return_documents=bool(asked.return_documents))


@posted.post("/rerank", summary="Rerank, in Infinity's format", openapi_extra=_RERANK_EXAMPLE)
async def rerank_infinity(asked: RerankRequest, call: Call) -> RerankReply:
    return await _rerank(asked, call, return_documents=bool(asked.return_documents), as_strings=True)


async def _rerank(
    asked: RerankRequest, call: Call, *, return_documents: bool, as_strings: bool = False
) -> RerankReply:
    heading, matches = await _ranked(call, asked, asked.documents, "documents")
    results = []
    for index, match in matches.items():
        raise_if_failed(match)
        scores = _scores(match)
        relevance = scores.get("sigmoid", (1 + scores["cosine"]) / 2)
        result = Reranked(index=index, relevance_score=relevance, truncated=was_cut(match))
        if return_documents:
            result["document"] = match.text if as_strings else {"text": match.text}
        results.append(result)
    return RerankReply(**heading, results=results[: asked.top_n])


async def _ranked(
    call: Call, asked: RankRequest | RerankRequest, candidates: list[Any], field: str
) -> tuple[dict[str, Any], dict[int, Doc]]:
    """The fields of `Ranking`, and the matches by their index, best first. A bad query fails the call."""
    request = asked.start(RANK)
    add_docs(docs_of(request), [to_doc(asked.query, "query")])
    matches = docs_of(request)[0].matches
    add_docs(matches, await to_docs(candidates, field, call.service.limits))
    index_of = {match.id: index for index, match in enumerate(matches)}
    job = await call.check(request)
    [query] = docs_of(await call.answer(job))
    raise_if_failed(query)
    info = job.pipeline.info
    heading = {"model": info.model, "fingerprint": info.fingerprint, "query_truncated": was_cut(query)}
    return heading, {index_of[match.id]: match for match in query.matches}


def _scores(match: Doc) -> dict[str, float]:
    return {kind: match.scores[name].value for kind, name in SCORE_NAMES.items() if name in match.scores}
