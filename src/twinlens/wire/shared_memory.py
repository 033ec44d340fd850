"""Hands bytes by reference between the processes of one user on one Linux machine.

A segment is a file with no name, which others open through its owner's descriptor. So it takes nothing of
/dev/shm, and goes when its owner does.
"""

import os
import re
import secrets
import weakref
from contextlib import suppress
from functools import cache
from typing import NamedTuple, Self

from .errors import Code, ServiceError

_REFERENCE = re.compile(
    r"shared-memory:(/proc/\d{1,9}/fd/\d{1,9})/([0-9a-f]{32})/(\d{1,15})/(\d{1,15})", re.ASCII
)
_MOST_KEPT_BYTES = 256 << 20


class Span(NamedTuple):
    """A part of a segment. As a string it can be a document's `uri`."""

    path: str
    # Only the segment has it, so that a reference cannot lead to any other file.
    secret: str
    start: int
    length: int

    def __str__(self) -> str:
        return f"shared-memory:{self.path}/{self.secret}/{self.start}/{self.length}"

    @classmethod
    def parse(cls, uri: str) -> Self | None:
        found = _REFERENCE.fullmatch(uri)
        return cls(found[1], found[2], int(found[3]), int(found[4])) if found else None

    def is_reachable(self) -> bool:
        """Opens nothing, so it is safe for any caller's reference. Only one that passes may be read."""
        with suppress(OSError):
            return self._is_at(self.path) and os.lstat(self.path).st_uid == os.geteuid()
        return False

    def read(self) -> bytes:
        descriptor = self._open(os.O_RDONLY)
        try:
            return os.pread(descriptor, self.length, self.start)
        finally:
            os.close(descriptor)

    def write(self, data: bytes | memoryview) -> None:
        descriptor = self._open(os.O_WRONLY)
        try:
            _write(descriptor, data, self)
        finally:
            os.close(descriptor)

    def _open(self, access: int) -> int:
        with suppress(OSError):
            descriptor = os.open(self.path, access | os.O_NONBLOCK | os.O_NOCTTY)
            # The owner may have closed the segment, and given its number to another file.
            if self._is_at(f"/proc/self/fd/{descriptor}"):
                return descriptor
            os.close(descriptor)
        raise ServiceError(Code.INTERNAL, "the image is no longer in shared memory")

    def _is_at(self, path: str) -> bool:
        return os.readlink(path) == f"/memfd:{self.secret} (deleted)"  # noqa: PTH115


class Segment:
    def __init__(self) -> None:
        self._secret, self.used = secrets.token_hex(16), 0
        self._descriptor = os.memfd_create(self._secret)
        self.close = weakref.finalize(self, os.close, self._descriptor)
        self._path = f"/proc/{os.readlink('/proc/self')}/fd/{self._descriptor}"  # noqa: PTH115

    def reserve(self, length: int) -> Span:
        self.used += length
        return Span(self._path, self._secret, self.used - length, length)

    def add(self, data: bytes) -> Span:
        _write(self._descriptor, data, span := self.reserve(len(data)))
        return span


class Segments:
    """Keeps segments for another use, since writing to new memory takes five times as long."""

    def __init__(self) -> None:
        self._spare: list[Segment] = []
        # The size of each that has been kept, spare or in use again. None shrinks.
        self._sizes: dict[Segment, int] = {}

    def take(self) -> Segment:
        return self._spare.pop() if self._spare else Segment()

    def give_back(self, segment: Segment, *, is_unused: bool) -> None:
        """Unless it is certain that no other process still works on it, it is closed."""
        size = max(self._sizes.pop(segment, 0), segment.used)
        if is_unused and size + sum(self._sizes.values()) <= _MOST_KEPT_BYTES:
            self._sizes[segment], segment.used = size, 0
            self._spare.append(segment)
        else:
            segment.close()

    def close(self) -> None:
        while self._spare:
            self.give_back(self._spare.pop(), is_unused=False)


@cache
def can_share() -> bool:
    """It takes Linux, and a process that the others of its user may look into."""
    with suppress(AttributeError, OSError, ServiceError):
        span = (_segment := Segment()).add(b"probe")
        return span.is_reachable() and span.read() == b"probe"
    return False


def _write(descriptor: int, data: bytes | memoryview, span: Span) -> None:
    if os.pwrite(descriptor, data, span.start) != span.length:
        raise OSError("shared memory is full")
