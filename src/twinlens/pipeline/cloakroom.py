"""Keeps a request's images in the gateway while split and rank, which never look at one, have the request."""

from collections.abc import Iterator
from typing import Any


class Cloakroom:
    """Equal bytes get equal tickets, so split finds repeats. Every image is taken, so none can pose as a ticket."""

    def __init__(self) -> None:
        self._images: list[bytes] = []

    def take_images(self, docs: Any) -> None:
        tickets: dict[bytes, int] = {}
        for message, field in _image_fields(docs):
            if image := getattr(message, field):
                setattr(message, field, b"%d" % tickets.setdefault(image, len(tickets)))
        self._images = list(tickets)

    def return_images(self, docs: Any) -> None:
        if self._images:
            for message, field in _image_fields(docs):
                if ticket := getattr(message, field):
                    setattr(message, field, self._images[int(ticket)])


def _image_fields(docs: Any) -> Iterator[tuple[Any, str]]:
    for doc in docs:
        match doc.WhichOneof("content"):
            case "blob":
                yield doc, "blob"
            case "tensor":
                yield doc.tensor.dense, "buffer"
        for nested in (doc.chunks, doc.matches):
            if nested:
                yield from _image_fields(nested)
