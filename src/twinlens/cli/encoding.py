"""Sends the commands' sources to the server."""

from collections import deque
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import twinlens
from twinlens.cli.sources import Source, Sources
from twinlens.cli.terminal import Troubles, progress
from twinlens.collection.npz import Entry, Origin

if TYPE_CHECKING:
    from twinlens.client import Client
    from twinlens.client.items import Item
    from twinlens.client.results import Vector
    from twinlens.wire.requests import ModelInfo


def origin_of(info: "ModelInfo") -> Origin:
    return Origin(info.model, info.fingerprint, info.dimensions)


def encode(
    client: "Client", sources: Sources, troubles: Troubles
) -> Generator[tuple[Entry, "Vector"], None, None]:
    """The vectors of the good sources, in order. The others go to `troubles`."""
    sent: deque[Source] = deque()

    def items() -> Iterator["Item"]:
        for source in sources:
            sent.append(source)
            yield Path(source.entry.path) if source.entry.path else twinlens.Text(source.text)

    with progress(len(sources)) as advance:
        for embedding in client.stream(items()):
            entry = sent.popleft().entry
            advance()
            if embedding.vector is None:
                troubles.cannot_read(
                    entry.name, str(embedding.error).removeprefix(f"cannot read {entry.path}: ")
                )
                continue
            if embedding.truncated:
                troubles.was_cut(entry.name)
            yield entry, embedding.vector
