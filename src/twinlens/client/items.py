"""Users' items as documents. Files are read here: the server opens no path."""

import os
import re
from collections.abc import AsyncIterable, Iterable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from twinlens.inputs.lossless import pil_to_bytes
from twinlens.inputs.suffixes import has_image_suffix
from twinlens.inputs.uris import decode_data_uri, is_data_uri
from twinlens.wire.arrays import read_array, write_array
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.messages import Doc, Document

Item: TypeAlias = str | os.PathLike[str] | bytes | Image.Image | NDArray[Any] | Document

_WEB_ADDRESS = re.compile(r"https?://\S+$", re.IGNORECASE)
_IMAGE_DATA_URI = re.compile(r"data:image/", re.IGNORECASE)


class Text(str):
    """A string that is text, whatever it looks like. Wrap what your own users type in this."""


class Url(str):
    """The address of an image, for the server to fetch from a host that it allows."""


def is_one_item(items: object) -> bool:
    if isinstance(items, np.ndarray):
        return items.ndim < 4 and items.dtype.kind not in "OUS"
    single = (str, os.PathLike, bytes, bytearray, memoryview, Image.Image, Document)
    return isinstance(items, single) or not isinstance(items, Iterable | AsyncIterable)


def to_doc(item: Item) -> Doc:
    match item:
        case Url():
            return Doc(uri=item)
        case str():
            return _from_string(item)
        case os.PathLike():
            return Doc(blob=_read(Path(item)))
        case bytes() | bytearray() | memoryview():
            return Doc(blob=bytes(item))
        case Image.Image():
            return Doc(blob=pil_to_bytes(item))
        case np.ndarray():
            doc = Doc()
            write_array(doc.tensor, item)
            # What the server's guard would refuse the whole request for.
            read_array(doc.tensor)
            return doc
        case Document():
            return _from_document(item)
    raise ServiceError(Code.INVALID, f"a {type(item).__name__} is neither an image nor a text")


def _from_string(text: str) -> Doc:
    if not isinstance(text, Text):
        if _IMAGE_DATA_URI.match(text):
            return Doc(blob=decode_data_uri(text))
        # Embedding a file's name in place of its picture would be a silently wrong result.
        if has_image_suffix(text) and (_WEB_ADDRESS.match(text) or os.path.isfile(text)):  # noqa: PTH113
            how = "Url(...)" if _WEB_ADDRESS.match(text) else "Path(...)"
            raise ServiceError(
                Code.INVALID, f"{text!r} names an image: pass {how} for it, or Text(...) for the words"
            )
    try:
        return Doc(text=text)
    except UnicodeError:
        raise ServiceError(Code.INVALID, "the text is not valid Unicode: it has a lone surrogate") from None


def _from_document(document: Document) -> Doc:
    if document.text:
        return _from_string(Text(document.text))
    if document.blob:
        return Doc(blob=document.blob)
    if document.tensor is not None:
        return to_doc(np.asarray(document.tensor))
    uri = document.uri or ""
    if is_data_uri(uri):
        return Doc(blob=decode_data_uri(uri))
    return to_doc(Path(uri)) if uri and not _WEB_ADDRESS.match(uri) else Doc(uri=uri)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ServiceError(Code.INVALID, f"cannot read {path}: {error.strerror}") from None
