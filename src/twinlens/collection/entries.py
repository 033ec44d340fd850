"""What a vector stands for, and the stamp that tells a later run whether that has changed."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

from twinlens.wire.items import Modality

# NumPy pads all the names to the longest, so one huge line would swell them all.
_LONGEST_NAME = 1000
# Ends a text's stamp. Raising it has stored texts encoded again. Those of twinlens 0.1.0 have none.
_TEXT_REVISION = 2


class Stamp(NamedTuple):
    """Of a file. twinlens 0.1.0 wrote only the first part."""

    # The size and two times. Photo tools put the time of modification back, but cannot that of the status.
    status: str
    inode: str = ""
    # Of the content. Empty until the file is read.
    digest: str = ""

    @classmethod
    def of(cls, file: os.stat_result) -> Self:
        return cls.parse(cls.text_of(file))

    @staticmethod
    def text_of(file: os.stat_result) -> str:
        return f"{file.st_size}-{file.st_mtime_ns}-{file.st_ctime_ns}:{file.st_ino}:"

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(*text.split(":", 2))

    @property
    def size(self) -> int:
        return int(self.status.partition("-")[0])

    @property
    def modified(self) -> int:
        return int(self.status.partition("-")[2].rpartition("-")[0])

    def __str__(self) -> str:
        return ":".join(self)


class Entry(NamedTuple):
    name: str
    # Absolute for an image, and empty for a text.
    path: str
    stamp: str

    @classmethod
    def of_text(cls, text: str) -> Self:
        digest = hashlib.blake2b(to_blob(text), digest_size=16).hexdigest()
        name = text if len(text) <= _LONGEST_NAME else f"{text[: _LONGEST_NAME - 9]}…{digest[:8]}"
        return cls(name, "", f"{digest}:{_TEXT_REVISION}")

    @property
    def key(self) -> str:
        return self.path or self.stamp.partition(":")[0]

    @property
    def kind(self) -> Modality:
        return "image" if self.path else "text"

    @property
    def is_row(self) -> bool:
        """Of a table. Its stamp starts with its key, which is the table's name and a number."""
        return "#" in self.stamp

    def unfinished(self) -> Self:
        """With the same key, and a stamp that nothing matches."""
        return self._replace(stamp="" if self.path else self.key)

    def with_digest(self, content: bytes) -> Self:
        digest = hashlib.sha256(content).hexdigest()[:24]
        return self._replace(stamp=str(Stamp.parse(self.stamp)._replace(digest=digest)))

    def read(self) -> tuple[Self, bytes | Path]:
        """A file's entry with its digest, and its content. On failure its path, for which the client says why."""
        try:
            with open(self.path, "rb", buffering=0) as file:  # noqa: PTH123  (a Path costs as much as the read)
                return self.with_digest(content := file.readall()), content
        except OSError:
            return self, Path(self.path)


def real_path(file: Path) -> str:
    """The path that a file is known by: absolute, and through no linked folder."""
    return str(Path(os.path.realpath(file.parent), file.name))


def to_blob(text: str) -> bytes:
    """SQLite keeps long lists out of memory, but its text type refuses file names that are not UTF-8."""
    return text.encode(errors="surrogateescape")


def from_blob(blob: bytes) -> str:
    return blob.decode(errors="surrogateescape")


def to_row(entry: Entry) -> tuple[bytes, ...]:
    """For the columns key, name, path and stamp."""
    return tuple(map(to_blob, (entry.key, *entry)))


def from_row(row: Iterable[bytes]) -> Entry:
    """From the columns name, path and stamp."""
    return Entry(*map(from_blob, row))
