"""The images and texts in the files, folders and lists that the user names."""

import os
import sqlite3
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from itertools import chain, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import twinlens
from twinlens.collection.entries import Entry, from_blob, from_row, real_path, to_blob, to_row
from twinlens.collection.lists import LIST_SUFFIX, is_list, path_in, read_lines
from twinlens.collection.walk import Walk, image_stamp
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.items import Modality

if TYPE_CHECKING:
    from twinlens.client.results import Embedding, Vector
    from twinlens.client.session import Session


class Report(Protocol):
    """Is told of progress, and of bad inputs as they turn up, so that no list of them grows in memory."""

    def cannot_read(self, name: str, cause: object) -> None: ...

    def was_cut(self, text: str) -> None: ...

    def progress(self, items: Iterator["Embedding"], total: int) -> Iterator["Embedding"]: ...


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

    def encode(self, client: "Session") -> Generator[tuple[Entry, "Vector"], None, None]:
        """The vectors of the good sources, in order."""
        sent: deque[Entry] = deque()

        def items() -> Iterator[Path | str]:
            for entry, text in self:
                sent.append(entry)
                yield Path(entry.path) if entry.path else twinlens.Text(text)

        for embedding in self._report.progress(client.stream(items()), len(self)) if self else ():
            entry = sent.popleft()
            if embedding.vector is None:
                cause = str(embedding.error).removeprefix(f"cannot read {entry.path}: ")
                self._report.cannot_read(entry.name, cause)
                continue
            if embedding.truncated:
                self._report.was_cut(entry.name)
            yield entry, embedding.vector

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
