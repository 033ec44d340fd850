"""Cohere's embed, in its two versions."""

import base64
import uuid
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from twinlens.gateway.http.items import Items, ModelRequest, raise_if_failed, to_docs
from twinlens.gateway.http.replies import Shape
from twinlens.gateway.http.routes import Call, example, new_router
from twinlens.pipeline.settings import Limits
from twinlens.wire.arrays import read_array
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.messages import ENCODE, Doc
from twinlens.wire.requests import add_docs, docs_of, read_results, was_cut

posted = new_router(posted=True)

# Cohere's int8 and uint8 are left out: they need each dimension's range, which depends on the user's data.
_Type = Literal["float", "base64", "binary", "ubinary"]
_WRITERS: dict[_Type, Callable[[NDArray[Any]], Any]] = {
    "float": lambda vector: vector.tolist(),
    "base64": lambda vector: base64.b64encode(vector.data).decode(),
    "binary": lambda vector: (np.packbits(vector > 0).astype(int) - 128).tolist(),
    "ubinary": lambda vector: np.packbits(vector > 0).tolist(),
}


class EmbedRequest(ModelRequest):
    texts: Items | None = None
    images: Items | None = None
    inputs: list[Any] | None = None
    """Each has a `content` of one part, of type text or image_url. Give just one of texts, images and inputs."""
    embedding_types: list[_Type] | None = None
    """The binary types hold the signs, eight to a number."""
    truncate: Literal["END", "START", "NONE"] | None = None
    """A long text loses its end. With START or NONE it is refused."""
    output_dimension: int | None = None
    """Any but the model's own is refused."""
    max_tokens: None = None
    """Refused: a text is cut only at the model's context."""


class EmbedReply(Shape):
    id: str
    response_type: Literal["embeddings_floats", "embeddings_by_type"]
    model: str
    fingerprint: str
    embeddings: dict[str, list[Any]] | list[list[float]]
    """A list for each of `embedding_types`. From /v1 without them, the float vectors alone."""
    texts: list[str]
    meta: dict[str, Any]
    """`billed_units` counts tokens and images, and `warnings` tells of texts that were cut."""


_EXAMPLE = example({"texts": ["a cat", "a dog"]})


@posted.post("/v1/embed", summary="Vectors, in Cohere's v1 format", openapi_extra=_EXAMPLE)
async def embed_v1(asked: EmbedRequest, call: Call) -> EmbedReply:
    return await _embed(asked, call, asked.embedding_types)


@posted.post("/v2/embed", summary="Vectors, in Cohere's v2 format", openapi_extra=_EXAMPLE)
async def embed_v2(asked: EmbedRequest, call: Call) -> EmbedReply:
    return await _embed(asked, call, asked.embedding_types or ["float"])


async def _embed(asked: EmbedRequest, call: Call, types: list[_Type] | None) -> EmbedReply:
    info, request = call.service.pipeline(asked.model).info, asked.start(ENCODE)
    if asked.output_dimension not in (None, info.dimensions):
        raise ServiceError(Code.INVALID, f"output_dimension: this model's vectors have {info.dimensions}")
    add_docs(docs_of(request), await _to_docs(asked, call.service.limits))
    reply = await call.answer(await call.check(request))
    docs = docs_of(reply)
    for doc in docs:
        raise_if_failed(doc)
    cut = [doc.id for doc in docs if was_cut(doc)]
    if cut and asked.truncate in ("START", "NONE"):
        raise ServiceError(
            Code.INVALID, f"{cut[0]}: the text outruns the model's context: set truncate to END"
        )

    vectors = [read_array(doc.embedding) for doc in docs]
    written: Any = {name: map(_WRITERS[name], vectors) for name in types or ["float"]}
    # `send_json` looks inside a field only if another is itself an iterator.
    texts: Any = (doc.text for doc in docs if asked.texts)
    units = {"input_tokens": int(read_results(reply)["tokens"]), "images": sum(not doc.text for doc in docs)}
    warnings = [f"{place} outran the model's context, and was cut" for place in cut]
    return EmbedReply.model_construct(
        id=str(uuid.uuid4()),
        response_type="embeddings_by_type" if types else "embeddings_floats",
        model=info.model,
        fingerprint=info.fingerprint,
        embeddings=written if types else written["float"],
        texts=texts,
        meta={"billed_units": units, "warnings": warnings},
    )


async def _to_docs(asked: EmbedRequest, limits: Limits) -> list[Doc]:
    match asked.texts or [], asked.images or [], asked.inputs or []:
        case [_, *_] as texts, [], []:
            # Not all taken for words: LiteLLM puts data URIs here too, if the last of its items is a text.
            return await to_docs(texts, "texts", limits)
        case [], [_, *_] as images, []:
            return await to_docs(images, "images", limits, "image")
        case [], [], [_, *_] as inputs:
            return await to_docs(
                [_only_part(each, index) for index, each in enumerate(inputs)], "inputs", limits
            )
    raise ServiceError(Code.INVALID, "just one of texts, images and inputs must have items")


def _only_part(given: Any, index: int) -> dict[str, str]:
    match given:
        case {"content": [{"type": "text", "text": str(text)}]}:
            return {"text": text}
        case {"content": [{"type": "image_url", "image_url": {"url": str(url)}}]}:
            return {"image": url}
    cause = (
        "content must be one part, of type text or image_url: this model has no vector for several together"
    )
    raise ServiceError(Code.INVALID, f"inputs[{index}]: {cause}")
