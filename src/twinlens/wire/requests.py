"""What twinlens reads from a request and adds to a reply, beyond the documents' own fields."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError
from google.protobuf.struct_pb2 import ListValue, Struct

from .errors import Code, ServiceError
from .messages import ENCODE, RANK, Doc, Request

# Parameters of a request.
DROP_IMAGE_CONTENT = "drop_image_content"
ITEM_ERRORS = "item_errors"
# Picks the model for a Flow's own endpoints.
MODEL = "model"
# Of the texts, for the models that are told it.
LANGUAGE = "language"
# The side of a JPEG to put in each image's tags. Only the gateway may set it, since it makes replies large.
PREVIEW = "twinlens_preview"

# A match's scores, by their `op_name`.
SCORE_NAMES = {"softmax": "clip_score", "cosine": "clip_score_cosine", "sigmoid": "clip_score_sigmoid"}

RESULTS = "__results__"
OURS = "twinlens"
_MOST_TAG_LEVELS = 16


@dataclass(frozen=True)
class ModelInfo:
    model: str
    fingerprint: str
    dimensions: int
    logit_scale: float | None
    logit_bias: float | None
    # What the server encodes: "image", "text" or both.
    towers: list[str]


class Capacity(NamedTuple):
    """What a client needs to know to keep a server busy."""

    # Items in flight, of the kind that the request had.
    depth: int = 0
    # Processes that share the port. A connection reaches only one.
    gateways: int = 1
    # Each can work on a file of its own.
    decoders: int = 0
    # Whether a caller on the same machine may leave its files in shared memory, and send a `Span` as each one's uri.
    takes_references: int = False


def parse_request(data: bytes) -> Request:
    try:
        request = Request.FromString(data)
    except DecodeError:
        raise ServiceError(Code.INVALID, "not a docarray 0.21 request, or one nested too deeply") from None
    if request.data.WhichOneof("documents") == "docs_bytes":
        raise ServiceError(Code.INVALID, "docs_bytes is refused because it is a pickle: send docs")
    return request


def new_request(endpoint: str, /, **parameters: Any) -> Request:
    request = Request()
    request.header.exec_endpoint = endpoint
    request.parameters.update(parameters)
    return request


def new_model_request(
    endpoint: str, model: str | None, language: str | None, parameters: Mapping[str, Any]
) -> Request:
    """One in whose reply a bad item carries its own error. A model or language among the parameters wins."""
    given = {ITEM_ERRORS: True, **({LANGUAGE: language} if language else {}), **parameters}
    if model := given.pop(MODEL, None) or model:
        if endpoint in (ENCODE, RANK):
            endpoint = f"{endpoint}/{model}"
        else:
            given[MODEL] = model
    return new_request(endpoint, **given)


def docs_of(request: Request) -> Any:
    return request.data.docs.docs


def add_docs(field: Any, docs: Iterable[Doc]) -> None:
    """`extend` serialises each document and parses it again, which copies an image three times."""
    for doc in docs:
        field.add().CopyFrom(doc)


def parameter(request: Request, name: str) -> Any:
    value = request.parameters.fields.get(name)
    return None if value is None or value.WhichOneof("kind") is None else request.parameters[name]


def plain(value: Any) -> Any:
    """Protobuf's own conversion raises on an infinity."""
    if isinstance(value, Struct):
        return {key: plain(value[key]) for key in sorted(value.keys())}
    if isinstance(value, ListValue):
        return list(map(plain, value.items()))
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53 else value


def check_tags(tags: Any, levels: int = _MOST_TAG_LEVELS) -> None:
    """Protobuf cannot parse a message that is too deep, and a match's tags lie deeper than a document's."""
    if isinstance(tags, dict | list):
        if not levels:
            raise ServiceError(Code.INVALID, f"the tags are over {_MOST_TAG_LEVELS} levels deep")
        for each in tags.values() if isinstance(tags, dict) else tags:
            check_tags(each, levels - 1)


def write_results(reply: Request, **values: Any) -> None:
    reply.parameters.get_or_create_struct(RESULTS).get_or_create_struct(OURS).update(values)


def read_results(reply: Request) -> Any:
    return reply.parameters[RESULTS][OURS]


def write_model_info(reply: Request, info: ModelInfo) -> None:
    write_results(reply, **vars(info))


def read_model_info(reply: Request) -> ModelInfo:
    results = read_results(reply)
    names = ("model", "fingerprint", "logit_scale", "logit_bias")
    found = {name: results[name] for name in names}
    return ModelInfo(dimensions=int(results["dimensions"]), towers=[*results["towers"]], **found)


def write_capacity(reply: Request, capacity: Capacity) -> None:
    write_results(reply, **capacity._asdict())


def read_capacity(reply: Request) -> Capacity:
    results = reply.parameters.get_or_create_struct(RESULTS).get_or_create_struct(OURS)
    return Capacity(**{name: int(results[name]) for name in Capacity._fields if name in results})


def set_tags(doc: Doc, **values: Any) -> None:
    doc.tags.get_or_create_struct(OURS).update(values)


def tags_of(doc: Doc) -> dict[str, Any]:
    return dict(doc.tags[OURS].items()) if OURS in doc.tags.fields else {}


def clear_tags(doc: Doc) -> None:
    if OURS in doc.tags.fields:
        del doc.tags[OURS]


def error_about(doc: Doc, code: Code, cause: str) -> ServiceError:
    """The error of a whole request that this document has failed."""
    return ServiceError(code, f"document {doc.id[:100]!r}: {cause}")


def tag_error(doc: Doc, error: ServiceError) -> None:
    # It may name a file whose name is not UTF-8.
    set_tags(doc, code=error.code.value, error=error.message.encode(errors="backslashreplace").decode())


def error_of(doc: Doc) -> ServiceError | None:
    found = tags_of(doc)
    return ServiceError(Code(found["code"]), found["error"]) if "error" in found else None


def was_cut(doc: Doc) -> bool:
    return tags_of(doc).get("truncated", False)
