"""OpenAI's embeddings and models, with Jina's and Infinity's ways to send images."""

import base64
import itertools
from typing import Any, Literal

from starlette.requests import Request

from twinlens.gateway.http.items import Items, ModelRequest, raise_if_failed, to_docs
from twinlens.gateway.http.replies import Shape
from twinlens.gateway.http.routes import Call, TheService, example, new_router
from twinlens.model.spec import Tower
from twinlens.pipeline.pipeline import Pipeline
from twinlens.wire.arrays import read_array
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.messages import ENCODE, Doc
from twinlens.wire.requests import add_docs, docs_of, read_results, was_cut

posted, models = new_router(posted=True), new_router()


class EmbeddingsRequest(ModelRequest):
    input: Items
    """Texts and images, in any mix."""
    encoding_format: Literal["float", "base64"] | None = None
    """base64 gives little-endian float32, at a quarter of the size. The default is float."""
    modality: Tower | None = None
    """What the bare strings are. By default a data URI is an image, and a phrase is a text."""
    dimensions: int | None = None
    """Any but the model's own is refused."""


class Embedding(Shape):
    object: Literal["embedding"] = "embedding"
    index: int
    embedding: list[float] | str
    """A vector of unit length."""
    truncated: bool
    """The text outran the model's context, and only its start was read."""


class Usage(Shape):
    prompt_tokens: int
    total_tokens: int


class EmbeddingsReply(Shape):
    object: Literal["list"] = "list"
    model: str
    fingerprint: str
    """Vectors can be compared only if their fingerprints are equal."""
    data: list[Embedding]
    usage: Usage
    """Tokens of the texts. Images count for none."""


class ServedModel(Shape):
    object: Literal["model"] = "model"
    id: str
    created: int = 0
    owned_by: str = "twinlens"
    fingerprint: str
    dimensions: int
    devices: list[str]
    """One entry for each live encode replica."""


class ModelList(Shape):
    object: Literal["list"] = "list"
    data: list[ServedModel]


@models.get("/v1/models", summary="The served models, in OpenAI's format. The first is the default")
async def list_models(service: TheService) -> ModelList:
    return ModelList(data=[*map(_described, service.pipelines.values())])


@models.get("/v1/models/{model:path}", summary="A served model, by name")
async def get_model(model: str, service: TheService, request: Request) -> ServedModel:
    described = _described(service.pipeline(model))
    request.scope["served"]["fingerprint"] = described.fingerprint
    return described


@posted.post("/embeddings", summary="The same, at Infinity's path", openapi_extra=example({"input": "a cat"}))
@posted.post(
    "/v1/embeddings",
    summary="Vectors for texts and images, in OpenAI's format",
    openapi_extra=example({"input": ["a cat", "a dog"]}),
)
async def embed(asked: EmbeddingsRequest, call: Call) -> EmbeddingsReply:
    info, request = call.service.pipeline(asked.model).info, asked.start(ENCODE)
    if asked.dimensions not in (None, info.dimensions):
        raise ServiceError(Code.INVALID, f"dimensions: this model's vectors have {info.dimensions}")
    add_docs(docs_of(request), await to_docs(asked.input, "input", call.service.limits, asked.modality))
    reply = await call.answer(await call.check(request))
    for doc in docs_of(reply):
        raise_if_failed(doc)

    def embedding(index: int, doc: Doc) -> Embedding:
        vector = read_array(doc.embedding)
        written = (
            base64.b64encode(vector.data).decode() if asked.encoding_format == "base64" else vector.tolist()
        )
        return Embedding.model_construct(index=index, embedding=written, truncated=was_cut(doc))

    tokens = int(read_results(reply)["tokens"])
    data: Any = itertools.starmap(embedding, enumerate(docs_of(reply)))
    usage = Usage(prompt_tokens=tokens, total_tokens=tokens)
    return EmbeddingsReply.model_construct(
        model=info.model, fingerprint=info.fingerprint, data=data, usage=usage
    )


def _described(pipeline: Pipeline) -> ServedModel:
    info = pipeline.info
    return ServedModel(
        id=info.model, fingerprint=info.fingerprint, dimensions=info.dimensions, devices=pipeline.devices
    )
