"""What an item is, for the client and for HTTP. The server calls this, so it never touches the file system."""

import re
from collections.abc import Mapping
from typing import Any, Literal

from .errors import Code, ServiceError
from .messages import Doc
from .suffixes import READABLE, UNREADABLE
from .uris import decode_data_uri, is_data_uri

Modality = Literal["image", "text"]

# Browsers label a HEIC file application/octet-stream, and a sentence may begin with "data:".
_IMAGE_URI = re.compile(r"data:(image/|application/octet-stream[;,]|[^\s,]{0,200};base64,)", re.IGNORECASE)
_BASE64_PAYLOAD = re.compile(r";base64,[\w+/%-]{16}")
# The first bytes of JPEG, PNG, GIF, WebP, TIFF, BMP and HEIC or AVIF.
BASE64_IMAGE = re.compile(
    r"([/_]9j[/_]|iVBORw0KGg|R0lGOD|UklGR|SUkqA|TU0AK|Qk[0-3].{5}AAAA|AAAA..Z0eX)[\w+/-]{24}", re.ASCII
)
URL = re.compile(r"[a-z][a-z0-9+.:-]{1,20}://", re.IGNORECASE)
_LOCATION = re.compile(rf"{URL.pattern}|file:/|(~|\.\.?|[a-z]:|[/\\][^\s/\\]*)[/\\]", re.IGNORECASE)
_SUFFIX = re.compile(rf"({READABLE}|{UNREADABLE})(#.+)?", re.IGNORECASE)
_QUERY = re.compile(r"\?.+")
# How cameras and file managers end a name that has spaces: "10.41.07", "(1)", "PM", "copy".
_LAST_OF_A_NAME = re.compile(r"[\W\d_]+|[AP]M|copy", re.IGNORECASE)
# Two words or more, and no folder.
_SENTENCE = re.compile(r"[^\s/\\]++\s[^/\\]++")
_MARKUP = re.compile(r"!\[[^\]]*\]\([^)]+\)|<img\s[^>]+>", re.IGNORECASE)
_LONGEST_NAME = 4096


def read_item(item: Any, modality: Modality | None = None) -> Doc:
    """A JSON item as a document. `modality` says what a bare string is."""
    match split_item(item, modality):
        case "text", str(text):
            return Doc(text=well_formed(text))
        case "image", str(source):
            # Decoded here, because a blob is dropped after the first stage and a URI travels through them all.
            try:
                return Doc(blob=decode_data_uri(source if is_data_uri(source) else f"data:;base64,{source}"))
            except ServiceError:
                # A URL, or something that preprocess will refuse as this item's own error.
                return Doc(uri=well_formed(source))
    cause = 'an item is a string, {"text": string} or {"image": string}'
    match item:
        case int() | [int(), *_]:
            cause = (
                "token ids belong to another vocabulary: send the text "
                "(in LangChain, check_embedding_ctx_length=False)"
            )
    raise ServiceError(Code.INVALID, cause)


def split_item(
    item: Any, modality: Modality | None = None, forms: tuple[str, str] = ('{"image": ...}', '{"text": ...}')
) -> tuple[Modality | None, Any]:
    """What an item says that it is, and its content. `forms` are how the caller writes an image and a text."""
    if isinstance(item, str):
        modality = modality or ("image" if _IMAGE_URI.match(item) else None)
        if modality is None and names_a_picture(item):
            raise ambiguous(item, forms)
        return modality or "text", item
    if isinstance(item, Mapping) and (item.get("text") is None) != (item.get("image") is None):
        return ("image", item["image"]) if item.get("text") is None else ("text", item["text"])
    return None, item


def names_a_picture(text: str) -> bool:
    """Whether a string is a picture's path, address or base64, and not words that mention one."""
    # Frameworks put a few lines of metadata before a picture's base64.
    if _BASE64_PAYLOAD.search(text) or BASE64_IMAGE.search(text, 0, 1000):
        return True
    name = text[:_LONGEST_NAME].strip().strip("\"'\ufeff")
    *before, last = name.rsplit(maxsplit=1) or [""]
    located = _LOCATION.match(name)
    if (located and not before) or _MARKUP.fullmatch(name):
        return True
    stem, _, suffix = _QUERY.sub("", last).rpartition(".")
    if len(text) > _LONGEST_NAME or not (stem and _SUFFIX.fullmatch(suffix)):
        return False
    if located or not before:
        return True
    # Words, then a file's name: either a sentence or a name with spaces in it.
    (words,) = before
    if _LOCATION.match(last) or "\n" in name:
        return False
    return not _SENTENCE.fullmatch(words) or bool(_LAST_OF_A_NAME.fullmatch(stem))


def ambiguous(text: str, forms: tuple[str, str]) -> ServiceError:
    shown = repr(text[:40]) + "..." * (len(text) > 40)
    return ServiceError(
        Code.INVALID, f"{shown} seems to name an image: pass {forms[0]} for it, or {forms[1]} for the words"
    )


def well_formed(text: str) -> str:
    """JavaScript leaves half a surrogate pair where it cuts a string inside an emoji. Protobuf refuses those."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
