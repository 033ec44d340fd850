"""Texts and images as HTTP clients write them, turned into documents."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, WithJsonSchema

from twinlens.gateway.guard import check_count
from twinlens.gateway.http.bodies import Upload
from twinlens.gateway.http.replies import Shape
from twinlens.gateway.service import Service
from twinlens.inputs.uris import decode_data_uri, is_data_uri
from twinlens.model.spec import Tower
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.messages import Doc, Request
from twinlens.wire.requests import DROP_IMAGE_CONTENT, ITEM_ERRORS, error_of, new_request

# Browsers label a HEIC file application/octet-stream, and a sentence may begin with "data:".
_IMAGE_URI = re.compile(r"data:(image/|[^\s,]{0,200};base64,)", re.IGNORECASE)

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
    """May be left out. Any but the served model is refused."""


def start_request(service: Service, endpoint: str, asked: ModelRequest) -> Request:
    """A request whose reply carries each bad item's error on the item, and no images."""
    if asked.model:
        service.check_model_name(asked.model)
    return new_request(endpoint, **{ITEM_ERRORS: True, DROP_IMAGE_CONTENT: True})


def to_docs(service: Service, items: list[Any], field: str, modality: Tower | None = None) -> list[Doc]:
    """Each document's id is its place in the request, such as `input[3]`."""
    check_count(len(items), service.settings)
    return [to_doc(item, f"{field}[{index}]", modality) for index, item in enumerate(items)]


def to_doc(item: Any, place: str, modality: Tower | None = None) -> Doc:
    """`modality` says what a bare string is. Without it, a data URI is an image and all else is text."""
    match item:
        case str() if modality == "image" or (modality is None and _IMAGE_URI.match(item)):
            return _image(item, place)
        case str():
            return Doc(id=place, text=well_formed(item))
        case Upload():
            return Doc(id=place, blob=item.data)
        case {"text": str(text)} if item.get("image") is None:
            return Doc(id=place, text=well_formed(text))
        case {"image": str(source)} if item.get("text") is None:
            return _image(source, place)
        case int() | [int(), *_]:
            cause = (
                "token ids belong to another vocabulary: send the text "
                "(in LangChain, check_embedding_ctx_length=False)"
            )
        case _:
            cause = 'an item is a string, {"text": string} or {"image": string}'
    raise ServiceError(Code.INVALID, f"{place}: {cause}")


def raise_if_failed(doc: Doc) -> None:
    if error := error_of(doc):
        raise ServiceError(error.code, f"{doc.id}: {error}")


def well_formed(text: str) -> str:
    """JavaScript leaves half a surrogate pair where it cuts a string inside an emoji. Protobuf refuses those."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _image(source: str, place: str) -> Doc:
    """Decoded here, because a blob is dropped after the first stage and a URI travels through them all."""
    try:
        return Doc(
            id=place, blob=decode_data_uri(source if is_data_uri(source) else f"data:;base64,{source}")
        )
    except ServiceError:
        # A URL, or something that preprocess will refuse as this item's own error.
        return Doc(id=place, uri=well_formed(source))
