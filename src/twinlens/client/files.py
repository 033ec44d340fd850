"""Puts a call's image files into its requests: by reference where the server is on this machine, or else whole."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from ..wire.messages import Doc
from ..wire.shared_memory import Segment, Segments, can_share


def attach(docs: Sequence[Doc], files: Sequence[bytes], segments: Segments | None) -> Segment | None:
    """A document whose file is empty stays as it is. The segment must last until the request is answered."""
    pairs = [(doc, file) for doc, file in zip(docs, files, strict=True) if file]
    if pairs and segments and can_share():
        with suppress(OSError):
            segment = segments.take()
            for (doc, _), uri in zip(pairs, _add(segment, [file for _, file in pairs]), strict=True):
                doc.uri = uri
            return segment
    for doc, file in pairs:
        doc.blob = file
    return None


def _add(segment: Segment, files: list[bytes]) -> list[str]:
    """Equal files get one reference, and so are encoded once. Hashing is slow, so lengths are compared first."""
    lengths = Counter(map(len, files))
    keys = [file if lengths[len(file)] > 1 else len(file) for file in files]
    uris = {key: str(segment.add(file)) for key, file in dict(zip(keys, files, strict=True)).items()}
    return [uris[key] for key in keys]
