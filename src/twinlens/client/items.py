"""Python objects as documents. Files are read here: the server opens no path."""

import os
import stat
import sys
from collections.abc import AsyncIterable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from ..wire.arrays import read_array, write_array
from ..wire.errors import Code, ServiceError
from ..wire.items import BASE64_IMAGE, URL, Modality, ambiguous, read_item, split_item
from ..wire.messages import Doc
from ..wire.suffixes import has_image_suffix
from ..wire.uris import is_data_uri

# Most of the types are other libraries', which are not imported here.
Item: TypeAlias = Any
Items: TypeAlias = Item | Iterable[Item]

_FORMS = ("Path(...) or Url(...)", "Text(...)")
_BYTES = (bytes, bytearray, memoryview)
# The most that a protocol buffer holds.
_MOST_BYTES = 2**31 - 2**20


class Text(str):
    """A string that is text, whatever it looks like. Wrap what your own users type in this."""

    # Known by this and not by the class, of which twinlens and twinlens_client each have their own.
    twinlens_form = "text"


class Url(str):
    """The address of an image, for the server to fetch from a host that it allows."""

    twinlens_form = "url"


def is_one_item(items: object) -> bool:
    """Many things that are one item can also be iterated: a mapping by its keys, a file by its lines."""
    if hasattr(items, "columns"):
        raise ServiceError(Code.INVALID, f"a {type(items).__name__} is a table: pass one of its columns")
    if isinstance(items, np.ndarray):
        return items.ndim == 0 or (items.ndim < 4 and items.dtype.kind not in "OUST")
    if isinstance(items, (str, Mapping, *_BYTES)) or _is_tensor(items):
        return getattr(items, "ndim", 0) < 4
    return _is_file(items) or hasattr(items, "as_py") or not isinstance(items, Iterable | AsyncIterable)


def to_doc(item: Item) -> Doc:
    content = to_doc_or_file(item)
    return Doc(blob=content) if isinstance(content, bytes) else content


def to_doc_or_file(item: Item) -> "Doc | bytes":
    """An image file stays bytes, since each way into a document and out again would copy it."""
    modality, content = _unwrap(item)
    try:
        return Doc(text=content) if modality == "text" else _image(content)
    except UnicodeError:
        raise ServiceError(Code.INVALID, "the text is not valid Unicode: it has a lone surrogate") from None


def modality_of(item: Item) -> Modality | None:
    """None for an item that is empty or will be refused. No file is read."""
    with suppress(ServiceError):
        modality, content = _unwrap(item)
        return None if isinstance(content, (str, *_BYTES)) and not content else modality
    return None


def _unwrap(item: Item, modality: Modality | None = None) -> tuple[Modality, Any]:
    """What an item is, and the string, bytes, path, file or pixels in it."""
    if hasattr(item, "as_py"):  # an Arrow scalar
        item = item.as_py()
    if isinstance(item, str):
        if modality != "text" and (form := getattr(item, "twinlens_form", None)):
            return ("text", item) if form == "text" else ("image", Url(item))
        found = split_item(item, modality, _FORMS)[0] or "text"
        if found == "text" and not modality and _is_a_file_name(item):
            raise ambiguous(item, _FORMS)
        return found, item
    if modality == "text":
        raise ServiceError(Code.INVALID, f"a text must be a string, not a {type(item).__name__}")
    if isinstance(item, Mapping):
        # A Hugging Face data set's cell is an image. Its path is only a label where there are bytes.
        cell = item.get("bytes") or item.get("path")
        said, content = split_item({**item, "image": cell} if item.get("image") is None else item)
        if said:
            return _unwrap(content, said)
        cause = "a mapping needs a value for just one of text, image and bytes or path"
        raise ServiceError(Code.INVALID, f"{cause}; this has {list(item)!s:.100}")
    if is_instance(item, "docarray", "Document"):
        if item.text or not (item.blob or item.uri or item.tensor is not None):
            return "text", item.text
        return "image", item.blob or (item.uri if item.tensor is None else item.tensor)
    pixels = _is_tensor(item) or is_instance(item, "PIL.Image", "Image")
    if pixels or isinstance(item, (os.PathLike, *_BYTES)) or _is_file(item):
        return "image", item
    raise ServiceError(Code.INVALID, f"a {type(item).__name__} is neither an image nor a text")


def _image(image: Any) -> "Doc | bytes":
    if isinstance(image, str):
        if isinstance(image, Url) or URL.match(image):
            return Doc(uri=image)
        if is_data_uri(image) or BASE64_IMAGE.match(image):
            return read_item(image, "image")
    if isinstance(image, _BYTES):
        return bytes(image)
    if isinstance(image, str | os.PathLike) or _is_file(image):
        return _read(image)
    if is_instance(image, "PIL.Image", "Image"):
        from .lossless import pil_to_bytes

        return pil_to_bytes(image)
    doc = Doc()
    write_numbers(doc.tensor, image)
    return doc


def write_numbers(field: Any, numbers: Any, dtype: Any = None) -> None:
    try:
        array = np.asarray(
            numbers.numpy(force=True) if is_instance(numbers, "torch", "Tensor") else numbers, dtype
        )
    except (TypeError, ValueError, OverflowError) as error:
        raise ServiceError(Code.INVALID, f"cannot read the array: {error}") from None
    write_array(field, array)
    # Raises what the server would refuse the whole request for.
    read_array(field)


def _read(source: Any) -> bytes:
    name = "the file" if _is_file(source) else str(source)[:1000]
    try:
        if _is_file(source):
            if not isinstance(source.read(0), bytes):
                raise ValueError('open an image with "rb"; for texts, pass file.read().splitlines()')
            # A buffer that was just written stands at its end.
            with suppress(AttributeError, OSError):
                source.seek(0)
            return bytes(source.read())
        status = Path(source).stat()
        # A pipe would wait for ever, and a device may never end.
        if not stat.S_ISREG(status.st_mode):
            raise ValueError("it is not a regular file")
        if status.st_size > _MOST_BYTES:
            raise ServiceError(Code.TOO_LARGE, f"cannot read {name}: it is over 2 GB")
        return Path(source).read_bytes()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ServiceError(Code.INVALID, f"cannot read {name}: {cause}") from None


def _is_a_file_name(text: str) -> bool:
    """One word is a label, even if a file has that name."""
    return ("/" in text[1:] or os.sep in text[1:] or has_image_suffix(text)) and os.path.exists(text)  # noqa: PTH110


def _is_file(item: object) -> bool:
    return callable(getattr(item, "read", None)) and not isinstance(item, os.PathLike)


def _is_tensor(item: object) -> bool:
    """NumPy's or another library's. A column, such as a pandas Series, has one dimension."""
    return isinstance(item, np.ndarray) or (hasattr(item, "__array__") and getattr(item, "ndim", 0) > 1)


def is_instance(item: object, module: str, name: str) -> bool:
    """Imports nothing: whoever has such an object has imported its library."""
    return isinstance(item, getattr(sys.modules.get(module), name, ()))
