"""The OpenAPI description, made from the shapes that the routes read and write."""

from importlib.metadata import version
from typing import Any

from pydantic.json_schema import models_json_schema

from twinlens.gateway.http.embeddings import EmbeddingsReply, EmbeddingsRequest, ModelList, ServedModel
from twinlens.gateway.http.post import PostReply, PostRequest
from twinlens.gateway.http.ranking import RankReply, RankRequest, RerankReply, RerankRequest
from twinlens.gateway.http.replies import ErrorReply, Shape

_REFERENCE = "#/components/schemas/{model}"
_DESCRIPTION = (
    'An Item is a string, {"text": string} or {"image": string}. A bare string is a text, unless it is a data URI. '
    "An image is a data URI, base64, or a URL on a host that the server allows. "
    "If the server has a key, send it as Authorization: Bearer KEY."
)
_LABELS = ["a cat", "a dog"]
_RERANK_EXAMPLE = {"query": "a kitten", "documents": _LABELS, "top_n": 1}

_POSTS: dict[str, tuple[str, type[Shape], type[Shape], dict[str, Any]]] = {
    "/v1/embeddings": (
        "Vectors for texts and images, in OpenAI's format",
        EmbeddingsRequest,
        EmbeddingsReply,
        {"input": _LABELS},
    ),
    "/rank": (
        "Every score of the candidates against a query, sent as JSON or as a form with files",
        RankRequest,
        RankReply,
        {"query": "a kitten", "candidates": _LABELS},
    ),
    "/v1/rerank": ("Rerank, in Jina's and Cohere's v1 format", RerankRequest, RerankReply, _RERANK_EXAMPLE),
    "/v2/rerank": ("Rerank, in Cohere's v2 format", RerankRequest, RerankReply, _RERANK_EXAMPLE),
    "/post": (
        "Encode or rank, in clip-as-service's format",
        PostRequest,
        PostReply,
        {"data": [{"text": "a cat"}], "execEndpoint": "/encode"},
    ),
}


def describe() -> dict[str, Any]:
    paths: dict[str, Any] = {}
    for path, (summary, request, reply, example) in _POSTS.items():
        content = {"application/json": {**_schema(request), "example": example}}
        if request is RankRequest:
            content["multipart/form-data"] = _schema(request)
        paths[path] = {"post": _operation(summary, reply, requestBody={"required": True, "content": content})}
    name = {"name": "model", "in": "path", "required": True, "schema": {"type": "string"}}
    gets = {
        "/v1/models": _operation("The served model, in OpenAI's format", ModelList),
        "/v1/models/{model}": _operation("The served model, by name", ServedModel, parameters=[name]),
        "/metrics": _operation("Prometheus metrics of every replica"),
        "/readyz": _operation("200 while every stage has a live replica, or else 503", security=[]),
        "/livez": _operation("200 while the gateway runs", security=[]),
    }
    paths |= {path: {"get": operation} for path, operation in gets.items()}

    shapes: list[type[Shape]] = [ErrorReply, ModelList]
    shapes += [shape for _, request, reply, _ in _POSTS.values() for shape in (request, reply)]
    _, schemas = models_json_schema([(shape, "validation") for shape in shapes], ref_template=_REFERENCE)
    return {
        "openapi": "3.1.0",
        "info": {"title": "twinlens", "version": version("twinlens"), "description": _DESCRIPTION},
        "paths": paths,
        "security": [{"key": []}],
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(summary: str, reply: type[Shape] | None = None, **more: Any) -> dict[str, Any]:
    content = {"application/json": _schema(reply)} if reply else {"text/plain": {}}
    responses = {
        "200": {"description": "Success", "content": content},
        "default": {"description": "An error", "content": {"application/json": _schema(ErrorReply)}},
    }
    return {"summary": summary, "responses": responses, **more}


def _schema(shape: type[Shape]) -> dict[str, Any]:
    return {"schema": {"$ref": _REFERENCE.format(model=shape.__name__)}}
