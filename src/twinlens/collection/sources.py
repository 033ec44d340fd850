"""The images and texts in the files, folders and lists that the user names."""

import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import chain, groupby, pairwise
from pathlib import Path
from typing import TYPE_CHECKING

from twinlens.collection.entries import Entry, Stamp, from_blob, from_row, real_path, to_blob, to_row
from twinlens.collection.lists import LIST_SUFFIX, is_list, path_in, read_lines
from twinlens.collection.rows import Report, Row, encode
from twinlens.collection.walk import Walk, image_stamp
from twinlens.system.threads import in_threads
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.items import Modality

if TYPE_CHECKING:
    from twinlens.client.results import Vector
    from twinlens.client.session import Session

_READERS, _LARGE_FILE = 4, 500_000


class Sources:
    """Each distinct item once, in the order given, and a folder's by name."""

    def __init__(self, database: sqlite3.Connection, report: Report, keep_failures: bool) -> None:
        self.kinds: set[Modality] = set()
        self._cannot_read = self._add_failure if keep_failures else report.cannot_read
        self._walk = Walk(self._cannot_read)
        self.folders, self.skipped = self._walk.folders, self._walk.skipped
        self.repeats = 0
        self._database = database
        self._report = report
        self._place = 0
        database.execute("CREATE TABLE sources (key UNIQUE, name, path, stamp, text, place)")

    def __len__(self) -> int:
        return self._database.execute("SELECT count(*) FROM sources").fetchone()[0]

    def __iter__(self) -> Iterator[tuple[Entry, str]]:
        """Each entry with its text, which is empty for an image. A failure has no stamp, and its cause."""
        for *row, text in self._database.execute(
            "SELECT name, path, stamp, text FROM sources ORDER BY place, name"
        ):
            yield from_row(row), from_blob(text)

    def drop(self, unwanted: Callable[[Entry], bool]) -> int:
        keys = ((to_blob(entry.key),) for entry, _ in self if unwanted(entry))
        return self._database.executemany("DELETE FROM sources WHERE key = ?", keys).rowcount

    def add_text(self, text: str) -> None:
        self._place += 1
        self._add(Entry.of_text(text), text)

    def add_path(self, name: str, *, literal: bool = False) -> None:
        self._place += 1
        if os.path.isdir(name):  # noqa: PTH112  (Path("") would be the current folder)
            for entry in self._walk.images(Path(name)):
                self._add(entry)
        elif is_list(name):
            self._add_list(name, literal)
        else:
            self._add_image(str(Path(name)), real_path(Path(name)), f", nor a list named *{LIST_SUFFIX}")

    def rows(self) -> Iterator[Row]:
        """Large files are read and hashed on threads. For the others, threads would cost more."""
        for is_large, run in groupby(self, lambda source: _is_large(source[0])):
            if is_large:
                yield from (row for _, row in in_threads(Row.of_source, run, _READERS))
            else:
                yield from map(Row.of_source, run)

    def encode(self, client: "Session") -> Iterator[tuple[Entry, "Vector"]]:
        """The vectors of the good sources, in order."""
        outcomes = self._report.progress(encode(client, self.rows(), self._report), len(self)) if self else ()
        return ((entry, vector) for entry, outcome in outcomes for vector in outcome.vectors.values())

    def _add(self, entry: Entry, text: str = "") -> None:
        self.kinds.add(entry.kind)
        row = (*to_row(entry), to_blob(text), self._place)
        added = self._database.execute("INSERT OR IGNORE INTO sources VALUES (?, ?, ?, ?, ?, ?)", row)
        self.repeats += not added.rowcount

    def _add_failure(self, name: str, cause: object) -> None:
        self._add(Entry(name, real_path(Path(name)), ""), str(cause))

    def _add_image(self, name: str, absolute: str, hint: str = "") -> None:
        try:
            self._add(Entry(name, absolute, str(image_stamp(absolute, hint))))
        except ValueError as error:
            self._cannot_read(name, error)

    def _add_list(self, name: str, literal: bool) -> None:
        hint, beside = "; --literal takes every line as a text", Path(name).parent
        for line, next_line in pairwise(chain(read_lines(name), [""])):
            try:
                path = None if literal else path_in(line, beside, next_line)
            except ValueError as error:
                self._cannot_read(line[:200], f"{error}{hint}")
                continue
            if path:
                self._place += 1
                self._add_image(str(path), real_path(path), hint)
            else:
                self.add_text(line)


def _is_large(entry: Entry) -> bool:
    return bool(entry.path and entry.stamp) and Stamp.parse(entry.stamp).size > _LARGE_FILE


@contextmanager
def gather(report: Report, *, keep_failures: bool = False) -> Iterator[Sources]:
    try:
        # A database with no name lives in a temporary file.
        with closing(sqlite3.connect("")) as database:
            yield Sources(database, report, keep_failures)
    except sqlite3.OperationalError as error:
        raise ServiceError(
            Code.SETUP, f"cannot list the inputs in a temporary file ({error}): set TMPDIR"
        ) from None
