"""Entries in SQLite, which keeps long lists on disk and out of memory."""

from collections.abc import Iterable

from twinlens.collection.npz import Entry


def to_blob(text: str) -> bytes:
    """SQLite's text type refuses the file names that are not UTF-8."""
    return text.encode(errors="surrogateescape")


def from_blob(blob: bytes) -> str:
    return blob.decode(errors="surrogateescape")


def to_row(entry: Entry) -> tuple[bytes, ...]:
    """For the columns key, name, path and stamp."""
    return tuple(map(to_blob, (entry.key, *entry)))


def from_row(row: Iterable[bytes]) -> Entry:
    """From the columns name, path and stamp."""
    return Entry(*map(from_blob, row))
