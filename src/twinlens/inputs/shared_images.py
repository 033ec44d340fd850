"""Hands image files and their pixels between the processes of one machine by reference, in memory that they share.

The memory is a file with no name, which others open through its owner's descriptor. So it takes nothing of
/dev/shm, goes when its owner does, and is never used twice: a replica that wakes up late can spoil nothing.
"""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from twinlens.wire.errors import Code, ServiceError


class SharedImage(NamedTuple):
    path: str
    # Only the owner's file has it, so that a reference cannot lead to any other.
    secret: str
    pixels_at: int
    file_at: int
    file_length: int

    def __str__(self) -> str:
        return " ".join(map(str, self))

    @classmethod
    def parse(cls, text: str) -> Self:
        path, secret, *numbers = text.split()
        return cls(path, secret, *map(int, numbers))

    def read_file(self) -> bytes:
        with self._opened() as descriptor:
            return os.pread(descriptor, self.file_length, self.file_at)

    def write_pixels(self, pixels: NDArray[np.uint8]) -> None:
        with self._opened() as descriptor:
            _write(descriptor, pixels.data, self.pixels_at)

    def read_pixels(self, side: int) -> NDArray[np.uint8]:
        with self._opened() as descriptor:
            data = os.pread(descriptor, side * side * 3, self.pixels_at)
        return np.frombuffer(data, np.uint8).reshape(side, side, 3)

    @contextmanager
    def _opened(self) -> Iterator[int]:
        gone = ServiceError(Code.INTERNAL, "the image is no longer in shared memory")
        try:
            descriptor = os.open(self.path, os.O_RDWR | os.O_NONBLOCK | os.O_NOCTTY)
        except OSError:
            raise gone from None
        try:
            if os.readlink(f"/proc/self/fd/{descriptor}") != f"/memfd:{self.secret} (deleted)":  # noqa: PTH115
                raise gone
            yield descriptor
        finally:
            os.close(descriptor)


@contextmanager
def share(files: Sequence[bytes], side: int) -> Iterator[list[SharedImage]]:
    """Each file, with a place for its pixels, for the length of the block."""
    secret = secrets.token_hex(16)
    descriptor = os.memfd_create(secret)
    try:
        path, images, at = f"/proc/{os.readlink('/proc/self')}/fd/{descriptor}", [], 0  # noqa: PTH115
        for file in files:
            _write(descriptor, file, at)
            images.append(SharedImage(path, secret, at + len(file), at, len(file)))
            at += len(file) + side * side * 3
        yield images
    finally:
        os.close(descriptor)


def can_share() -> bool:
    """It takes Linux, and a process that the others of its user may look into."""
    try:
        with share([b"probe"], 0) as (image,):
            return image.read_file() == b"probe" and os.stat("/proc/self/fd").st_uid == os.geteuid()  # noqa: PTH116
    except (AttributeError, OSError, ServiceError):
        return False


def _write(descriptor: int, data: bytes | memoryview, at: int) -> None:
    if os.pwrite(descriptor, data, at) != memoryview(data).nbytes:
        raise MemoryError
