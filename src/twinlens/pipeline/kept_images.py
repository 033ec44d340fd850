"""Keeps a request's images in the gateway while split and rank, which never look at one, have the request."""

from collections.abc import Iterator
from typing import Any

from xxhash import xxh3_128_digest

from twinlens.wire.shared_memory import Segment, Span


class KeptImages:
    """A number stands in for each image, and equal images get equal numbers, so that split finds repeats."""

    def __init__(self) -> None:
        self._images: list[bytes] = []

    def take_from(self, docs: Any) -> None:
        numbers: dict[bytes, int] = {}
        for message, field in _image_fields(docs):
            if image := getattr(message, field):
                # Python's own hash of a photo takes ten times as long.
                number = numbers.setdefault(xxh3_128_digest(image), len(numbers))
                self._images[number : number + 1] = [image]
                setattr(message, field, b"%d" % number)

    def put_back(self, docs: Any) -> None:
        if self._images:
            for message, field in _image_fields(docs):
                if number := getattr(message, field):
                    setattr(message, field, self._images[int(number)])

    def share_files(self, items: Any, side: int, segment: Segment) -> None:
        """Tell each item that is a file where that lies in shared memory, and where its pixels are to go."""
        for item in items:
            if file := segment.add(self._images[int(item.blob)]) if item.blob else Span.parse(item.uri):
                item.parent_id, item.blob, item.uri = f"{file} {segment.reserve(side * side * 3)}", b"", ""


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
