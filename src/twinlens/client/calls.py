"""Calls of a Flow's own endpoints, with documents as plain data in both directions."""

import json
import os
import uuid
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from ..wire.arrays import read_array
from ..wire.errors import Code, ServiceError
from ..wire.messages import Doc, Request
from ..wire.requests import OURS, RESULTS, add_docs, check_tags, docs_of, error_of, plain, was_cut
from .batches import BaseSession, has_images
from .items import Item, is_instance, is_one_item, to_doc, write_numbers
from .results import ItemErrors, Reply, vector_of, warn_of_cuts

_CONTENT = ("text", "image", "bytes", "path")
# Scores are the server's to give. They are allowed so that a document from a reply can be sent again.
_KEYS = ("id", "tags", "vector", "matches", "scores", *_CONTENT)


class Call:
    """One request, since only the executor knows whether its documents may be sent apart."""

    def __init__(
        self, session: BaseSession, endpoint: str, documents: Any, parameters: dict[str, Any]
    ) -> None:
        self._errors: dict[int, ServiceError] = {}
        docs = {}
        for index, document in enumerate([documents] if is_one_item(documents) else documents):
            try:
                docs[index] = write_document(document)
            except ServiceError as error:
                self._errors[index] = error
        if self._errors and not docs:
            # A request without documents may mean something else, such as "all".
            raise ItemErrors(self._errors, reply=Reply([], {}))
        self._indices = {doc.id: index for index, doc in docs.items()}
        request = session.new_request(endpoint, as_json(parameters, "parameters"))
        add_docs(docs_of(request), docs.values())
        self.answer = session.transport.submit(request, has_images(docs.values()))

    def read(self, answer: Request) -> Reply:
        documents, cut = [], []
        for place, doc in enumerate(docs_of(answer)):
            index = self._indices.get(doc.id, place)
            if error := error_of(doc):
                self._errors[index] = error
            else:
                documents.append(_read(doc))
                cut += [index] * was_cut(doc)
        warn_of_cuts(cut)
        results = plain(answer.parameters).get(RESULTS, {})
        # Jina files a result under the replica that gave it, such as indexer/rep-1.
        reply = Reply(documents, {name.split("/rep-")[0]: results[name] for name in results if name != OURS})
        if self._errors:
            raise ItemErrors(dict(sorted(self._errors.items())), reply=reply)
        return reply


def write_document(document: Item) -> Doc:
    if is_instance(document, "docarray", "Document"):
        fields = {"id": document.id, "tags": document.tags, "vector": document.embedding}
        fields["matches"] = document.matches
        has_content = document.content is not None or bool(document.uri)
    else:
        fields = dict(document) if isinstance(document, Mapping) else {}
        has_content = any(key in fields for key in _CONTENT) or not {"id", "vector"} & fields.keys()
    if unknown := [key for key in fields if key not in _KEYS]:
        raise ServiceError(Code.INVALID, f"a document has no {unknown[0]!r}, only {', '.join(_KEYS)}")
    doc = to_doc(document) if has_content else Doc()
    name, tags = fields.get("id", uuid.uuid4()), fields.get("tags") or {}
    if not isinstance(name, str | Integral | uuid.UUID | os.PathLike) or not str(name):
        raise ServiceError(Code.INVALID, f"an id is a string or a whole number, not {name!r:.40}")
    if not isinstance(tags, Mapping):
        raise ServiceError(Code.INVALID, f"tags are a mapping, not a {type(tags).__name__}")
    doc.id = as_json(str(name), "the id")
    check_tags(tags := as_json({name: tags[name] for name in tags if name != OURS}, "tags"))
    doc.tags.update(tags)
    if fields.get("vector") is not None:
        write_numbers(doc.embedding, fields["vector"], np.float32)
        if (vector := read_array(doc.embedding)).ndim != 1 or not (vector.size and np.isfinite(vector).all()):
            raise ServiceError(Code.INVALID, "a vector is one row of finite numbers")
    add_docs(doc.matches, map(write_document, fields.get("matches") or ()))
    return doc


def _read(doc: Doc) -> dict[str, Any]:
    content = {"text": doc.text or None, "image": doc.blob or doc.uri or None, "vector": vector_of(doc)}
    return {
        "id": doc.id,
        **{key: value for key, value in content.items() if value is not None},
        "tags": plain(doc.tags),
        "scores": {name: score.value for name, score in doc.scores.items()},
        "matches": [_read(match) for match in doc.matches],
    }


def as_json(value: Any, name: str) -> Any:
    """The value in the types that a protocol buffer's Struct holds, whose numbers are all doubles."""

    def convert(other: Any) -> Any:
        if hasattr(other, "tolist"):
            return other.tolist()
        if isinstance(other, os.PathLike):
            return os.fspath(other)
        raise TypeError(f"JSON has no {type(other).__name__}")

    def exact(digits: str) -> int:
        if abs(number := int(digits)) > 2**53:
            raise ValueError(f"{digits:.40} would be rounded, so pass it as a string")
        return number

    try:
        text = json.dumps(value, allow_nan=False, ensure_ascii=False, default=convert)
        return json.loads(text.encode(), parse_int=exact)
    except (TypeError, ValueError) as error:
        raise ServiceError(Code.INVALID, f"cannot send {name}: {error}") from None
