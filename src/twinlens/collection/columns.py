"""Which of a table's columns hold the images, the texts and the ids."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.items import BASE64_IMAGE
from twinlens.wire.suffixes import has_image_suffix

SAMPLE_ROWS = 16
TAR_KEY, TAR_IMAGE = "__key__", "image"

# The usual names, without their spaces and punctuation. One in an earlier pattern wins.
_USUAL = {
    "image": ["(image|img|photo|picture)(bytes|data)?", "(image|img|photo|picture)(file|(file)?(path|name))"],
    "text": ["text|txt|caption", "alt(text)?|description|prompt|sentence"],
    "id": ["id", "key|uu?id|sku|(image|img|photo)id"],
    # These mark a header, but are the images only if their cells look it.
    "file": ["file(path|name)?|path"],
}


class Columns(NamedTuple):
    """As the user gave them, None is for twinlens to choose. An empty name is no column."""

    image: str | None = None
    text: str | None = None
    id: str | None = None


def is_known(column: str, named: Collection[str]) -> bool:
    """Whether the user gave this name, or it is a usual one."""
    usual = any(_usual(role, [column]) for role in _USUAL)
    return usual or bool(column and column.casefold() in map(str.casefold, named))


def choose(
    table: str, columns: Sequence[str], sample: Sequence[Mapping[str, Any]], given: Columns
) -> Columns:
    def refusal(cause: str) -> ServiceError:
        listed = ", ".join(repr(column[:40]) for column in columns[:50])
        return ServiceError(Code.INVALID, f"{table} {cause}. Its columns are {listed}")

    def one(role: str, found: list[str]) -> str:
        if len(found) > 1:
            raise refusal(f"has {len(found)} columns that may be the {role}: name one with --{role}-column")
        return "".join(found)

    chosen = {role: name for role, name in given._asdict().items() if name is not None}
    for role, name in chosen.items():
        if name and name not in columns:
            chosen[role] = one(role, [column for column in columns if column.casefold() == name.casefold()])
            if not chosen[role]:
                raise refusal(f"has no column {name!r}")
    # An id may be a column that is also used for something else, such as a file's name.
    free = [column for column in columns if column not in (chosen.get("image"), chosen.get("text"))]
    if "id" not in chosen:
        chosen["id"] = one("id", _usual("id", free))
    if "image" not in chosen:
        # A caption or an id may be a file's name.
        others = {*_usual("text", free), *_usual("id", free)}
        found = [
            each for each in free if each not in others and any(_is_image(row.get(each)) for row in sample)
        ]
        found = [each for each in found if each != chosen["id"]] or found
        chosen["image"] = one("image", _usual("image", found) or found or _usual("image", free))
    if "text" not in chosen:
        rest = [column for column in free if column != chosen["id"]]
        # With no id beside it, a CSV's only column may have no header, and its first text would be lost.
        only = rest if len(rest) == 1 and chosen["id"] and not chosen["image"] else []
        chosen["text"] = one("text", _usual("text", free) or only)
    if not (chosen["image"] or chosen["text"]):
        raise refusal("has no obvious images or texts: name them with --image-column or --text-column")
    return Columns(**chosen)


def _usual(role: str, columns: Sequence[str]) -> list[str]:
    plain = {column: re.sub(r"[\W_]", "", column.casefold().removesuffix(" (again)")) for column in columns}
    matches = ([each for each in columns if re.fullmatch(name, plain[each])] for name in _USUAL[role])
    return next(filter(None, matches), [])


def _is_image(cell: Any) -> bool:
    if isinstance(cell, bytes):
        from twinlens.inputs.formats import identify

        try:
            return bool(identify(cell[:512]))
        except ServiceError:
            return False
    if isinstance(cell, str):
        return has_image_suffix(cell) or cell.startswith("data:image/") or bool(BASE64_IMAGE.match(cell))
    return isinstance(cell, Mapping) and {"bytes", "path"} <= cell.keys()
