"""The images and texts in the files, folders and lists that the user names."""

import argparse
import hashlib
import os
import sqlite3
import stat
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from twinlens.cli.tables import from_blob, from_row, to_blob, to_row
from twinlens.cli.terminal import Troubles, counted, inert, say
from twinlens.collection.npz import SUFFIX, UNFINISHED_SUFFIX, Entry
from twinlens.inputs.limits import MAX_TEXT_CHARS
from twinlens.inputs.suffixes import has_image_suffix
from twinlens.model.spec import Tower
from twinlens.wire.errors import Code, ServiceError

LIST_SUFFIX = ".txt"
STANDARD_INPUT = "-"

# NumPy pads all the names to the longest, so one huge line would swell them all.
_LONGEST_NAME = 1000
# No server takes more, and the client would read it all to find that out.
_LARGEST_FILE = 512 << 20
# Hidden files, macOS's resource forks, and the thumbnails of Synology's file servers.
_HOUSEKEEPING = (".", "@eaDir")


class Source(NamedTuple):
    entry: Entry
    # Empty for an image.
    text: str


class Sources:
    """Each distinct item once, in the order given, and a folder's by name."""

    def __init__(self, database: sqlite3.Connection, troubles: Troubles) -> None:
        self.towers: set[Tower] = set()
        self._database = database
        self._troubles = troubles
        self._place = 0
        self._repeats = 0
        self._skipped: Counter[str] = Counter()
        database.execute("CREATE TABLE sources (key UNIQUE, name, path, stamp, text, place)")

    def __len__(self) -> int:
        return self._database.execute("SELECT count(*) FROM sources").fetchone()[0]

    def __iter__(self) -> Iterator[Source]:
        for *row, text in self._database.execute(
            "SELECT name, path, stamp, text FROM sources ORDER BY place, name"
        ):
            yield Source(from_row(row), from_blob(text))

    def drop(self, unwanted: Callable[[Entry], bool]) -> int:
        keys = ((to_blob(entry.key),) for entry, _ in self if unwanted(entry))
        return self._database.executemany("DELETE FROM sources WHERE key = ?", keys).rowcount

    def add_text(self, text: str) -> None:
        self._place += 1
        name = text if len(text) <= _LONGEST_NAME else text[: _LONGEST_NAME - 1] + "…"
        self._add(Entry(name, "", hashlib.blake2b(to_blob(text), digest_size=16).hexdigest()), text)

    def add_path(self, name: str, *, literal: bool = False) -> None:
        self._place += 1
        if os.path.isdir(name):  # noqa: PTH112  (Path("") would be the current folder)
            self._add_folder(Path(name))
        elif is_list(name):
            self._add_list(name, literal)
        else:
            self._add_file(Path(name))

    def report(self) -> None:
        if skipped := self._skipped.total():
            kinds = ", ".join(f"{count:,} {kind}" for kind, count in self._skipped.most_common(5))
            say(f"skipped {counted(skipped, 'other file')} ({kinds}{', …' * (len(self._skipped) > 5)})")
        if self._repeats:
            say(f"left out {counted(self._repeats, 'repeat')}")

    def _add(self, entry: Entry, text: str = "") -> None:
        self.towers.add("image" if entry.path else "text")
        row = (*to_row(entry), to_blob(text), self._place)
        added = self._database.execute(
            "INSERT OR IGNORE INTO sources VALUES (?, ?, ?, ?, ?, ?)", row
        ).rowcount
        self._repeats += not added

    def _add_file(self, path: Path) -> None:
        self._add_image(str(path), os.path.join(os.path.realpath(path.parent), path.name))  # noqa: PTH118

    def _add_image(self, name: str, absolute: str) -> None:
        try:
            status = os.stat(absolute)  # noqa: PTH116  (a Path for every file would double the time of a scan)
        except OSError as error:
            self._troubles.cannot_read(name, error.strerror)
            return
        if not stat.S_ISREG(status.st_mode):
            self._troubles.cannot_read(name, "not a regular file")
        elif not status.st_size:
            self._troubles.cannot_read(name, "the file is empty")
        elif status.st_size > _LARGEST_FILE:
            self._troubles.cannot_read(name, f"larger than {_LARGEST_FILE >> 20} MiB")
        elif not looks_like_image(absolute):
            self._troubles.cannot_read(name, f"not an image, nor a list of texts named *{LIST_SUFFIX}")
        else:
            self._add(Entry(name, absolute, file_stamp(status)))

    def _add_folder(self, top: Path) -> None:
        # Links wait for the real folders, so that a folder that is reached both ways goes by its own name.
        folders, links, seen = [top], list[Path](), set[Path]()
        while folders or links:
            folder = (folders or links).pop()
            if (real := folder.resolve()) in seen:
                continue
            seen.add(real)
            prefix = "" if folder == Path() else os.path.join(folder, "")  # noqa: PTH118
            try:
                with os.scandir(real) as listing:
                    for found in listing:
                        if found.name.endswith(SUFFIX + UNFINISHED_SUFFIX):
                            continue
                        if found.name.startswith(_HOUSEKEEPING):
                            self._skipped["hidden"] += 1
                        elif os.path.isdir(found) if found.is_symlink() else found.is_dir():  # noqa: PTH112
                            (links if found.is_symlink() else folders).append(folder / found.name)
                        elif has_image_suffix(found.name) or (
                            "." not in found.name and looks_like_image(found.path)
                        ):
                            self._add_image(prefix + found.name, found.path)
                        else:
                            self._skipped[Path(found.name).suffix.lower()[:6] or "with no ending"] += 1
            except OSError as error:
                self._troubles.cannot_read(str(folder), error.strerror)

    def _add_list(self, name: str, literal: bool) -> None:
        for line in _lines(name):
            if literal or not has_image_suffix(line):
                self.add_text(line)
                continue
            self._place += 1
            if path := next(filter(os.path.lexists, (Path(line), Path(name).parent / line)), None):
                self._add_file(path)
            else:
                self._troubles.cannot_read(line, "no such file; --literal takes every line as a text")


@contextmanager
def gather(troubles: Troubles) -> Iterator[Sources]:
    try:
        # A database with no name lives in a temporary file.
        with closing(sqlite3.connect("")) as database:
            yield Sources(database, troubles)
    except sqlite3.OperationalError as error:
        raise ServiceError(
            Code.SETUP, f"cannot list the inputs in a temporary file ({error}): set TMPDIR"
        ) from None


def add_literal_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--literal",
        action="store_true",
        help="Take every line of a list as a text, even one that ends in .jpg.",
    )


def require_path(name: str) -> None:
    try:
        if name != STANDARD_INPUT:
            os.lstat(name)
    except OSError as error:
        raise ServiceError(Code.NOT_FOUND, f"cannot read {inert(name)}: {error.strerror}") from None


def is_list(name: str) -> bool:
    return name == STANDARD_INPUT or name.lower().endswith(LIST_SUFFIX)


def looks_like_image(name: str) -> bool:
    if has_image_suffix(name):
        return True
    if not os.path.isfile(name):  # noqa: PTH113  (opening a FIFO would wait for ever)
        return False
    from twinlens.inputs.formats import identify

    try:
        with Path(name).open("rb") as file:
            identify(file.read(512))
    except (OSError, ServiceError):
        return False
    return True


def file_stamp(status: os.stat_result) -> str:
    """With the time of the last change of status, since photo tools put the time of modification back."""
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def _lines(name: str) -> Iterator[str]:
    """Trimmed, and without the blank ones."""

    def refusal(cause: str) -> ServiceError:
        return ServiceError(Code.INVALID, f"cannot read {inert(name)}: {cause}")

    piped = name == STANDARD_INPUT
    try:
        with open(sys.stdin.fileno() if piped else name, encoding="utf-8-sig", closefd=not piped) as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_TEXT_CHARS + 1), ""), 1):
                if "\0" in line:
                    raise refusal(f"line {number} has a NUL character; save the file as UTF-8 text")
                if len(line.removesuffix("\n")) > MAX_TEXT_CHARS:
                    raise refusal(f"line {number} is longer than {MAX_TEXT_CHARS:,} characters")
                if text := line.strip():
                    yield text
    except UnicodeDecodeError:
        raise refusal("it is not UTF-8; save it as UTF-8 text") from None
    except OSError as error:
        raise refusal(str(error.strerror)) from None
