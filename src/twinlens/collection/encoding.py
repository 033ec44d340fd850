"""Sends sources to a model."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import twinlens
from twinlens.collection.entries import Entry
from twinlens.collection.sources import Problems, Source

if TYPE_CHECKING:
    from twinlens.client import Client
    from twinlens.client.items import Item
    from twinlens.client.results import Vector


def encode(
    client: "Client", sources: Iterable[Source], problems: Problems, advance: Callable[[], None]
) -> Generator[tuple[Entry, "Vector"], None, None]:
    """The vectors of the good sources, in order. `advance` is called for each source, good or bad."""
    sent: deque[Entry] = deque()

    def items() -> Iterator["Item"]:
        for entry, text in sources:
            sent.append(entry)
            yield Path(entry.path) if entry.path else twinlens.Text(text)

    for embedding in client.stream(items()):
        entry = sent.popleft()
        advance()
        if embedding.vector is None:
            problems.cannot_read(entry.name, str(embedding.error).removeprefix(f"cannot read {entry.path}: "))
            continue
        if embedding.truncated:
            problems.was_cut(entry.name)
        yield entry, embedding.vector
