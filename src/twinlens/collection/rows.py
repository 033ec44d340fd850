"""What `embed` encodes: rows, each with an image, a text or both. A folder's file or a list's line is one too."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

import twinlens
from twinlens.collection.entries import Entry

if TYPE_CHECKING:
    from twinlens.client.results import Vector
    from twinlens.client.session import Session

T = TypeVar("T")


class Report(Protocol):
    """Is told of progress, and of bad inputs as they turn up, so that no list of them grows in memory."""

    def cannot_read(self, name: str, cause: object) -> None: ...

    def was_cut(self, text: str) -> None: ...

    def progress(self, items: Iterator[T], total: int) -> Iterator[T]: ...


class Row(NamedTuple):
    entry: Entry
    # What messages call it.
    place: str
    # The client's items, by kind.
    items: dict[str, Any]
    # A fault that was found before encoding. The items are the part that is good.
    error: str = ""

    @classmethod
    def of_source(cls, source: tuple[Entry, str]) -> "Row":
        entry, text = source
        if not entry.stamp:
            return cls(entry, entry.name, {}, text)
        entry, item = entry.read() if entry.path else (entry, twinlens.Text(text))
        return cls(entry, entry.name, {entry.kind: item})


class Outcome(NamedTuple):
    # By kind. A row whose image failed may still have its text's.
    vectors: dict[str, "Vector"]
    error: str = ""


def encode(
    client: "Session", rows: Iterable[Row], report: Report
) -> Generator[tuple[Entry, Outcome], None, None]:
    """Every row's outcome, in order."""
    sent: deque[Row] = deque()

    def items() -> Iterator[Any]:
        for row in rows:
            sent.append(row)
            # The client refuses None without sending it, which keeps a row with no items in its place.
            yield from row.items.values() or [None]

    with closing(client.stream(items())) as embeddings:
        for first in embeddings:
            entry, place, asked, error = sent.popleft()
            vectors = {}
            for at, (kind, item) in enumerate(asked.items()):
                embedding = next(embeddings) if at else first
                if embedding.truncated:
                    report.was_cut(item)
                if embedding.vector is not None:
                    vectors[kind] = embedding.vector
                elif not error:
                    error = str(embedding.error).removeprefix(f"cannot read {entry.path}: ")
            if error:
                report.cannot_read(place, error)
            yield entry, Outcome(vectors, error)
