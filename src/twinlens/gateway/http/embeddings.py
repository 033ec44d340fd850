"""OpenAI's embeddings and models, with Jina's and Infinity's ways to send images."""

import base64
from typing import Literal

from twinlens.gateway.http.bodies import Body
from twinlens.gateway.http.items import Items, ModelRequest, raise_if_failed, start_request, to_docs
from twinlens.gateway.http.replies import Shape
from twinlens.gateway.service import Service
from twinlens.model.spec import Tower
from twinlens.wire.arrays import read_array
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.messages import ENCODE
from twinlens.wire.requests import add_docs, docs_of, read_results, was_cut


class EmbeddingsRequest(ModelRequest):
    input: Items
    """Texts and images, in any mix."""
    encoding_format: Literal["float", "base64"] | None = None
    """base64 gives little-endian float32, at a quarter of the size. The default is float."""
    modality: Tower | None = None
    """What the bare strings are. By default a data URI is an image, and all else is text."""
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


def served_model(service: Service) -> ServedModel:
    info = service.info
    return ServedModel(
        id=info.model, fingerprint=info.fingerprint, dimensions=info.dimensions, devices=service.devices
    )


async def embed(service: Service, body: Body) -> EmbeddingsReply:
    asked, info = body.to(EmbeddingsRequest), service.info
    request = start_request(service, ENCODE, asked)
    if asked.dimensions not in (None, info.dimensions):
        raise ServiceError(Code.INVALID, f"dimensions: this model's vectors have {info.dimensions}")
    add_docs(docs_of(request), to_docs(service, asked.input, "input", asked.modality))
    reply = await service.call(request, body.size)

    data = []
    for index, doc in enumerate(docs_of(reply)):
        raise_if_failed(doc)
        vector = read_array(doc.embedding)
        written = (
            base64.b64encode(vector.data).decode() if asked.encoding_format == "base64" else vector.tolist()
        )
        data.append(Embedding(index=index, embedding=written, truncated=was_cut(doc)))
    tokens = int(read_results(reply)["tokens"])
    usage = Usage(prompt_tokens=tokens, total_tokens=tokens)
    return EmbeddingsReply(model=info.model, fingerprint=info.fingerprint, data=data, usage=usage)
