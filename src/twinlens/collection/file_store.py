"""A store with a vector for each file, under its real path."""

import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_hexdigest

from twinlens.collection.changes import Changes
from twinlens.collection.entries import Entry, Stamp, to_blob
from twinlens.index import Record, SqliteStore
from twinlens.model import cache

# Records in one transaction.
_CHUNK = 1024


class FileStore(SqliteStore):
    """Each record has its file's stamp in the tag `stamp`."""

    def differences(
        self, found: Mapping[str, Entry], folders: Sequence[Path]
    ) -> tuple[list[Entry], set[str]]:
        """The files found in `folders` that are not stored as they are now, and the stored ones not found."""
        # Listing the store takes half as long as the walk, so it is spared while neither side has changed.
        files = (Path(f"{self.path}{ending}") for ending in ("", "-wal"))
        written = [Stamp.text_of(file.stat()) for file in files if file.exists() and file.stat().st_size]
        state = xxh3_128_hexdigest(
            to_blob("\0".join(chain(written, map(str, folders), chain.from_iterable(found.values()))))
        )
        if cache.recall(agreed := self.path.with_suffix(".agreed")) == state:
            return [], set()
        stored: dict[str, Any] = {}
        for prefix in prefixes(folders):
            stored |= self.list_tags(prefix)
        changed = [
            entry
            for path, entry in found.items()
            if not (tags := stored.pop(path, None))
            # The inode is left out: some file systems give new ones at every mount.
            or tags["stamp"].partition(":")[0] != entry.stamp.partition(":")[0]
        ]
        if not changed and not stored:
            cache.remember(agreed, state)
        return changed, set(stored)

    def follow(
        self,
        changed: Sequence[Entry],
        unseen: set[str],
        folders: Sequence[Path],
        track: Callable[[Sequence[Entry]], Iterable[Entry]] = iter,
    ) -> list[Entry]:
        """Follows moves and copies from any folder, and forgets what is gone. Returns what needs a new vector."""
        sizes = {entry.stamp.partition("-")[0] for entry in changed}
        related = (
            Entry("", path, tags["stamp"])
            for path, tags in self.list_tags().items()
            if path in unseen or tags["stamp"].partition("-")[0] in sizes
        )
        with closing(sqlite3.connect("")) as database:
            changes, compared = Changes(database, related), 0
            for entry in track(changed):
                changes.reuse(entry)
                compared += 1
            # A missing file may have moved to one that was not compared.
            for folder in folders if compared == len(changed) else ():
                changes.drop_missing(folder)
            renewed, removed = changes.renewed(), changes.removed()
        done: set[str] = set()
        for start in range(0, len(renewed), _CHUNK):
            self.put(records := list(self._reused(renewed[start : start + _CHUNK])))
            done.update(record.id for record in records)
        self.delete(path for path in removed if path not in done)
        return [entry for entry in changed if entry.path not in done]

    def current(self, entry: Entry) -> Record | None:
        """The record, if it is of the file as it is now."""
        record = self.get(entry.path)
        is_current = record and Stamp.parse(record.tags["stamp"]).status == Stamp.parse(entry.stamp).status
        return record if is_current else None

    def _reused(self, renewed: Iterable[tuple[str, Entry]]) -> Iterator[Record]:
        for old_path, entry in renewed:
            # An earlier chunk, or another process, may have put other content there.
            old = self.get(old_path)
            if old and Stamp.parse(old.tags["stamp"]).digest == Stamp.parse(entry.stamp).digest:
                yield Record(entry.path, old.vector, old.tags | {"stamp": entry.stamp})


def prefixes(folders: Iterable[Path]) -> list[str]:
    """What the paths in these folders start with. No path starts with two."""
    starts = {os.path.join(folder, "") for folder in folders}  # noqa: PTH118
    return [start for start in starts if not start.startswith(tuple(starts - {start}))]
