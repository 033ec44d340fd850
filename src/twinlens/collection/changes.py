"""Brings a list of stored entries in step with the disk: what is unchanged, moved, copied or gone."""

import os
import re
import sqlite3
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from twinlens.collection.entries import Entry, Stamp, from_blob, from_row, real_path, to_blob, to_row
from twinlens.collection.walk import HOUSEKEEPING

# `entries` is the list as it will be. Each uses the vector of a stored `row`, unless it is `fresh`.
_SCHEMA = """
CREATE TEMP TABLE stored (row INTEGER PRIMARY KEY, key, name, path, stamp, inode, digest);
CREATE INDEX temp.by_stamp ON stored (stamp);
CREATE INDEX temp.by_digest ON stored (digest, inode);
CREATE TEMP TABLE entries (key UNIQUE, name, path, stamp, row, fresh);
"""
# The start of a file that may have transparency, frames or HDR. twinlens 0.1.0 saw some of these as blank or faded.
_MAY_HAVE_LOOKED_BLANK = re.compile(
    rb"GIF8|II[*+]|MM\0|\x89PNG(.{21}[\4\6]|.*?(tRNS|acTL|cICP))|RIFF.{8}VP8[XL]"
    rb"|....ftyp.*?(:alpha|auxid:1|moov|nclx...[\x10\x12])",
    re.DOTALL,
)


class _Stored(NamedTuple):
    row: int
    path: str
    stamp: str
    inode: str
    digest: str


class Changes:
    """Kept in the temporary table `entries` of `database`. Rows count from 1."""

    def __init__(self, database: sqlite3.Connection, stored: Iterable[Entry]) -> None:
        self.any = False
        self.dropped = 0
        # How many files are missing from each folder that may be an unmounted disk.
        self.kept: Counter[Path] = Counter()
        self._run = database.execute
        database.executescript(_SCHEMA + "BEGIN")
        rows = ((*to_row(entry), *Stamp.parse(entry.stamp)[1:]) for entry in stored)
        database.executemany("INSERT INTO stored VALUES (NULL, ?, ?, ?, ?, ?, ?)", rows)
        database.executescript("INSERT INTO entries SELECT key, name, path, stamp, row, 0 FROM stored")

    def put(self, entry: Entry, row: int | None = None) -> None:
        """Gives the entry a stored row's vector, or with no row a fresh one."""
        self.any = True
        self._run(
            "INSERT INTO entries VALUES (?1, ?2, ?3, ?4, ?5, ?5 IS NULL) ON CONFLICT (key) "
            "DO UPDATE SET name = ?2, path = ?3, stamp = ?4, row = coalesce(?5, row), fresh = ?5 IS NULL",
            (*to_row(entry), row),
        )

    def reuse(self, entry: Entry) -> bool:
        """Whether a vector is stored that is true of the entry, under its own path or another."""
        key, now = to_blob(entry.key), Stamp.parse(entry.stamp)
        known = self._run("SELECT stamp FROM entries WHERE key = ?", (key,)).fetchone()
        if not entry.path:
            return known == (to_blob(entry.stamp),)
        if not known or (before := Stamp.parse(known[0].decode())).status != now.status:
            return self._follow_content(entry, now) or self._follow_time(entry, now)
        if not before.inode:
            if _may_have_looked_blank(entry.path):
                return False
            self.any = True
            self._run("UPDATE entries SET stamp = ? WHERE key = ?", (to_blob(entry.stamp), key))
        return True

    def drop_missing(self, folder: Path) -> None:
        """Of the files below a real folder. One that cannot be reached is not missing."""
        below = _starting_with(os.path.join(folder, ""))  # noqa: PTH118
        for (key,) in self._run("SELECT key FROM entries WHERE key BETWEEN ? AND ?", below):
            if _is_gone(path := from_blob(key)):
                nearest = next(filter(os.path.isdir, Path(path).parents))
                if _is_empty(nearest):
                    self.kept[nearest] += 1
                else:
                    self.dropped += self._drop(path)

    def renewed(self) -> list[tuple[str, Entry]]:
        """Each entry whose path or stamp has changed, after the stored path whose vector it uses."""
        rows = self._run(
            "SELECT old.path, new.name, new.path, new.stamp FROM entries new JOIN stored old USING (row) "
            "WHERE (new.path, new.stamp) != (old.path, old.stamp)"
        )
        return [(from_blob(old), from_row(new)) for old, *new in rows]

    def removed(self) -> list[str]:
        """The stored paths that have no entry any more."""
        return [
            from_blob(key) for (key,) in self._run("SELECT key FROM stored EXCEPT SELECT key FROM entries")
        ]

    def _follow_content(self, entry: Entry, now: Stamp) -> bool:
        # Renaming a folder leaves the stamps of its files as they were, so these need not be read.
        if found := self._with_stamp(f"{now.status}:{now.inode}:"):
            entry = entry._replace(stamp=found[0].stamp)
        elif self._with_stamp(f"{now.status.partition('-')[0]}-"):
            entry, _ = entry.read()
            digest = Stamp.parse(entry.stamp).digest or None
            found = self._find("digest = ? AND inode = ?", digest, now.inode) or self._find(
                "digest = ?", digest
            )
        for old in found[:1]:
            # A copy from a disk that is now unmounted has another inode. A link may stand where a folder was.
            if (old.inode == now.inode and _is_gone(old.path)) or real_path(
                Path(old.path)
            ) == entry.path != old.path:
                self._drop(old.path)
            self.put(entry, old.row)
        return bool(found)

    def _follow_time(self, entry: Entry, now: Stamp) -> bool:
        """For rows with no digest. Archives round times to seconds, which files of one size may then share."""
        size_and_time = now.status.rpartition("-")[0]
        match self._with_stamp(now.status if size_and_time.endswith("0" * 9) else f"{size_and_time}-"):
            case [old] if not old.digest and _is_gone(old.path):
                self._drop(old.path)
                if old.inode or not _may_have_looked_blank(entry.path):
                    self.put(entry, old.row)
                    return True
        return False

    def _with_stamp(self, start: str) -> list[_Stored]:
        return self._find("stamp BETWEEN ? AND ?", *_starting_with(start))

    def _find(self, condition: str, *values: object) -> list[_Stored]:
        rows = self._run(
            f"SELECT row, path, stamp, inode, digest FROM stored WHERE {condition} LIMIT 2", values
        )
        return [_Stored(row, from_blob(path), from_blob(stamp), *rest) for row, path, stamp, *rest in rows]

    def _drop(self, path: str) -> int:
        self.any = True
        return self._run("DELETE FROM entries WHERE key = ?", (to_blob(path),)).rowcount


def _starting_with(prefix: str) -> tuple[bytes, bytes]:
    return to_blob(prefix), to_blob(prefix) + b"\xff" * 256


def _is_gone(path: str) -> bool:
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def _is_empty(folder: Path) -> bool:
    with suppress(OSError), os.scandir(folder) as listing:
        return all(found.name.startswith(HOUSEKEEPING) for found in listing)
    return True


def _may_have_looked_blank(path: str) -> bool:
    with suppress(OSError), Path(path).open("rb") as file:
        return bool(_MAY_HAVE_LOOKED_BLANK.match(file.read(1 << 16)))
    return True
