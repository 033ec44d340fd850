"""Texts and images as HTTP clients write them, turned into documents."""

from typing import Annotated, Any

from pydantic import BeforeValidator, WithJsonSchema

from twinlens.gateway.guard import check_count
from twinlens.gateway.http.bodies import Upload
from twinlens.gateway.http.replies import Shape
from twinlens.model.spec import Tower
from twinlens.pipeline.settings import Limits
from twinlens.system.long_work import run_aside_if_many
from twinlens.wire.errors import ServiceError
from twinlens.wire.items import read_item, well_formed
from twinlens.wire.messages import Doc, Request
from twinlens.wire.requests import DROP_IMAGE_CONTENT, error_of, new_model_request

_ITEM_SCHEMA = {
    "title": "Item",
    "anyOf": [
        {"type": "string"},
        {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]},
        {"type": "object", "properties": {"image": {"type": "string"}}, "required": ["image"]},
    ],
}
# `to_doc` checks these, at less cost and with clearer errors than a union would.
Item = Annotated[Any, WithJsonSchema(_ITEM_SCHEMA)]
Items = Annotated[
    list[Any],
    BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
    WithJsonSchema({"anyOf": [_ITEM_SCHEMA, {"type": "array", "items": _ITEM_SCHEMA}]}),
]


class ModelRequest(Shape):
    model: str | None = None
    """One of the served models. By default, the first."""
    language: str | None = None
    """Of the texts, such as de or pt-BR. Only NLLB's models read it."""

    def start(self, endpoint: str, **parameters: Any) -> Request:
        """A request whose reply carries each bad item's error on the item, and no images."""
        model, language = (each and well_formed(each) for each in (self.model, self.language))
        return new_model_request(endpoint, model, language, {DROP_IMAGE_CONTENT: True, **parameters})


async def to_docs(items: list[Any], field: str, limits: Limits, modality: Tower | None = None) -> list[Doc]:
    """Each document's id is its place in the request, such as `input[3]`."""
    check_count(len(items), limits)
    docs = (to_doc(item, f"{field}[{index}]", modality) for index, item in enumerate(items))
    return await run_aside_if_many(len(items), list, docs)


def to_doc(item: Any, place: str, modality: Tower | None = None) -> Doc:
    try:
        doc = Doc(blob=item.data) if isinstance(item, Upload) else read_item(item, modality)
    except ServiceError as error:
        raise ServiceError(error.code, f"{place}: {error}") from None
    doc.id = place
    return doc


def raise_if_failed(doc: Doc) -> None:
    if error := error_of(doc):
        raise ServiceError(error.code, f"{doc.id}: {error}")
