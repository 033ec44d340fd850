"""Tells the words among the arguments of `twinlens rank` from the paths, and both from mistyped paths."""

import difflib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from twinlens.collection import npz as store
from twinlens.collection.lists import STANDARD_INPUT, is_list
from twinlens.collection.walk import image_stamp, looks_like_image
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.items import names_a_picture
from twinlens.wire.suffixes import has_image_suffix

TEXT_PREFIX = "text:"


class Words(str):
    """An argument that is a text. Any other is the path of something that exists."""


def read_query(argument: str) -> str:
    if argument.startswith(TEXT_PREFIX) or not _exists(argument):
        return _as_words(argument)
    if looks_like_image(argument):
        try:
            image_stamp(argument)
        except ValueError as error:
            raise ServiceError(Code.INVALID, f"cannot read {argument}: {error}") from None
        return argument
    if "/" in argument or _is_shaped_like_a_path(argument):
        raise _refusal(argument, "is not an image, and the query comes first")
    # A phrase may well be the name of a folder too.
    return Words(argument)


def read_candidates(arguments: Sequence[str], query: str) -> list[str]:
    candidates = [
        each if _exists(each) and not each.startswith(TEXT_PREFIX) else _as_words(each) for each in arguments
    ]
    # A mistyped folder has no shape to tell it by, but labels come with other labels.
    among_images = any(not isinstance(each, Words) and not is_list(each) for each in candidates)
    for argument, candidate in zip(arguments, candidates, strict=True):
        if isinstance(candidate, Words) and not argument.startswith(TEXT_PREFIX):
            alone = len(arguments) == 1
            if among_images or (alone and (isinstance(query, Words) or _is_near_a_name(argument))):
                raise _refusal(argument, "is no file or folder")
    return candidates


def is_saved_output(name: str) -> bool:
    return name.lower().endswith(store.SUFFIX)


def _as_words(argument: str) -> Words:
    if not argument.startswith(TEXT_PREFIX) and _is_shaped_like_a_path(argument):
        raise _refusal(argument, "is no file or folder")
    if not (text := argument.removeprefix(TEXT_PREFIX).strip()):
        raise ServiceError(Code.INVALID, "an argument is empty")
    return Words(text)


def _is_shaped_like_a_path(argument: str) -> bool:
    first, slash, _ = argument.partition("/")
    return (
        has_image_suffix(argument)
        or names_a_picture(argument)
        or is_list(argument)
        or is_saved_output(argument)
        or argument.endswith("/")
        or bool(slash and (first in ("", "~") or _is_near_a_name(first) or _exists(first)))
        or (Path(argument).suffix[1:].isalnum() and _is_near_a_name(argument))
    )


def _exists(argument: str) -> bool:
    return argument == STANDARD_INPUT or os.path.lexists(argument)


def _is_near_a_name(argument: str) -> bool:
    """Whether the current folder holds something that is spelt almost the same."""
    with suppress(OSError):
        names = (path.name.lower() for path in Path().iterdir())
        return bool(difflib.get_close_matches(argument.lower(), names, n=1, cutoff=0.8))
    return False


def _refusal(argument: str, fault: str) -> ServiceError:
    return ServiceError(
        Code.NOT_FOUND, f"'{argument}' {fault}; for the words, write '{TEXT_PREFIX}{argument}'"
    )
