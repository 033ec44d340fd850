"""Lists with a text or a file's path on each line."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from twinlens.inputs.limits import MAX_TEXT_CHARS
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.items import names_a_picture
from twinlens.wire.suffixes import has_image_suffix

LIST_SUFFIX = ".txt"
STANDARD_INPUT = "-"

_LARGEST_LIST = 512 << 20
# A byte-order mark is where another list was joined on.
_LINE = re.compile("[^\r\n\ufeff]+")
_COLUMN = re.compile(r"[^,;|\t]+")
_QUOTES = " \"'"


def is_list(name: str) -> bool:
    return name == STANDARD_INPUT or name.lower().endswith(LIST_SUFFIX)


def read_lines(name: str) -> Iterator[str]:
    """Trimmed, and without the blank ones."""
    from ftfy import guess_bytes

    def refusal(cause: object) -> ServiceError:
        return ServiceError(Code.INVALID, f"cannot read {name}: {cause}")

    piped, data = name == STANDARD_INPUT, bytearray()
    try:
        with open(sys.stdin.fileno() if piped else name, "rb", closefd=not piped) as file:
            while block := file.read(1 << 16):
                data += block
                if len(data) > _LARGEST_LIST:
                    raise refusal(f"it is larger than {_LARGEST_LIST >> 20} MiB; split it")
        text, _ = guess_bytes(bytes(data))
    except (OSError, UnicodeError) as error:
        raise refusal(getattr(error, "strerror", "it is damaged; save it as UTF-8 text")) from None
    for number, found in enumerate(_LINE.finditer(text), 1):
        if "\0" in found[0]:
            raise refusal(f"item {number} has a NUL character; save the file as UTF-8 text")
        if len(found[0]) > MAX_TEXT_CHARS:
            raise refusal(f"item {number} is longer than {MAX_TEXT_CHARS:,} characters")
        if line := found[0].strip():
            yield line


def path_in(line: str, beside: Path, next_line: str) -> Path | None:
    """What the line names, from the current folder or from `beside`. None for words, and ValueError for neither."""

    def existing(name: str) -> Path | None:
        places = (name, os.path.join(beside, name)) if name else ()  # noqa: PTH118  (Path is slower)
        return next(map(Path, filter(os.path.lexists, places)), None)

    if path := existing(line) or existing(line.strip(_QUOTES)):
        # Labels are often the names of folders too. `find` lists a folder and then what is in it.
        if "/" in line or next_line.startswith(f"{line}/") or not path.is_dir():
            return path
        return None
    if has_image_suffix(line.strip(_QUOTES)) or names_a_picture(line):
        raise ValueError("no such file")
    columns = [column.strip(_QUOTES) for column in _COLUMN.findall(line)]
    parts = (part for part in {*columns, *line.split()} if "." in part.strip(".") or "/" in part.strip("/"))
    if any(map(names_a_picture, columns)) or any(path and path.is_file() for path in map(existing, parts)):
        raise ValueError("it has a file's name among other things, and a list takes one item a line")
    return None
