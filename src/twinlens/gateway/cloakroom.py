"""Keeps a request's image files in the gateway while split and rank, which never open one, have the request."""

from collections.abc import Iterator
from typing import Any

from twinlens.wire import Doc


class Cloakroom:
    """Equal files get equal tickets, so split finds repeats. Every file is taken, so none can pose as a ticket."""

    def __init__(self) -> None:
        self._files: list[bytes] = []

    def take_files(self, docs: Any) -> None:
        tickets: dict[bytes, int] = {}
        for doc in _with_blobs(docs):
            if file := doc.blob:
                doc.blob = b"%d" % tickets.setdefault(file, len(tickets))
        self._files = list(tickets)

    def return_files(self, docs: Any) -> None:
        if self._files:
            for doc in _with_blobs(docs):
                if ticket := doc.blob:
                    doc.blob = self._files[int(ticket)]


def _with_blobs(docs: Any) -> Iterator[Doc]:
    for doc in docs:
        if doc.HasField("blob"):
            yield doc
        for nested in (doc.chunks, doc.matches):
            if nested:
                yield from _with_blobs(nested)
