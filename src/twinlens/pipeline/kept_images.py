"""Keeps a request's images in the gateway while split and rank, which never look at one, have the request."""

from collections.abc import Iterator
from typing import Any


class KeptImages:
    """A number stands in for each image, and equal images get equal numbers, so that split finds repeats."""

    def __init__(self) -> None:
        self._images: list[bytes] = []

    def take_from(self, docs: Any) -> None:
        numbers: dict[bytes, int] = {}
        for message, field in _image_fields(docs):
            if image := getattr(message, field):
                setattr(message, field, b"%d" % numbers.setdefault(image, len(numbers)))
        self._images = list(numbers)

    def put_back(self, docs: Any) -> None:
        if self._images:
            for message, field in _image_fields(docs):
                if number := getattr(message, field):
                    setattr(message, field, self._images[int(number)])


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
