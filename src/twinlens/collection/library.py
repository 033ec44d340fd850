"""A folder of photos and its index. Any thread may search it while one brings it up to date."""

import hashlib
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import count, takewhile
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import numpy as np

from twinlens.client.items import Text
from twinlens.client.results import Vector
from twinlens.client.session import Session
from twinlens.collection.duplicates import SKETCHES, Copies
from twinlens.collection.entries import Entry, Stamp, to_blob
from twinlens.collection.file_store import FileStore, prefixes
from twinlens.collection.indexing import Faults, Indexing
from twinlens.collection.pixels import SIDE, Squares
from twinlens.collection.walk import Walk
from twinlens.index import Owner
from twinlens.model.spec import TOWERS, Tower
from twinlens.pipeline.settings import Limits, from_variables
from twinlens.system.threads import in_threads
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.requests import ModelInfo

# Photos' cosines to a photo vary about three times as much as those to a phrase, which it would drown out.
_PHOTO_WEIGHT = 1 / 3


class Picture(NamedTuple):
    # Tells nothing of the path, and changes when the file does.
    id: str
    # The path, starting with the folder as it was given.
    name: str
    # Absolute.
    path: str


# A phrase, a photo's path or content, or an indexed picture.
Query = str | Path | bytes | Picture
# Is told what is being done ("comparing" or "indexing"), how many are done, and of how many.
Progress = Callable[[str, int, int], None]


def _ignore(*_: object) -> None:
    pass


class Library:
    """The index is in `cache_dir`, shared by all folders. `connect` gives a session with the towers that it names.

    It is called only when a tower is needed. Until `update` has walked the folder, the library is empty.
    """

    def __init__(self, folder: Path, cache_dir: Path, connect: Callable[[Sequence[Tower]], Session]) -> None:
        if not folder.is_dir():
            cause = "it is not a folder" if folder.exists() else "there is no such folder"
            raise ServiceError(Code.NOT_FOUND, f"cannot read {folder}: {cause}")
        self._folder, self._home, self._connect = folder, cache_dir / "photos", connect
        self._limits = Limits.among(from_variables())
        # The index tells what the photos show, so it is private. The store reports a folder that cannot be made.
        with suppress(OSError):
            self._home.mkdir(0o700, parents=True)
        self._sketches = FileStore(self._home / f"{SKETCHES.fingerprint}.sqlite", SKETCHES)
        self._opened = ExitStack()
        self._opened.callback(self._sketches.close)
        self._locks = {name: threading.Lock() for name in (*TOWERS, "model")}
        self._sessions: dict[Tower, Session] = {}
        self._model: tuple[ModelInfo, FileStore] | None = None
        self._prefixes: list[str] = []
        # By path: the files that the last walk found, and those of them that are indexed as they now are.
        self._found: dict[str, Entry] = {}
        self._indexed: dict[str, Entry] = {}
        self._paths_by_id: dict[str, str] = {}

    def __len__(self) -> int:
        return len(self._indexed)

    def close(self) -> None:
        """An update must have ended first."""
        self._opened.close()

    def info(self) -> ModelInfo:
        return self._open_model()[0]

    def update(
        self,
        progress: Progress = _ignore,
        cannot_read: Callable[[str, object], None] = _ignore,
        stop: threading.Event | None = None,
        *,
        encode: bool = True,
    ) -> None:
        """Indexes what is new or changed, follows moves and forgets what is gone. Stopping loses nothing.

        Without `encode` it needs no model, and is enough for `duplicates` but not for `search`.
        """

        def until_stopped(entries: Sequence[Entry]) -> Iterator[Entry]:
            return takewhile(lambda _: not (stop and stop.is_set()), entries)

        def compared(entries: Sequence[Entry]) -> Iterator[Entry]:
            # This is quick unless many files must be read, as after a change of their permissions.
            quiet_until = time.monotonic() + 1
            for number, entry in enumerate(until_stopped(entries), 1):
                yield entry
                if time.monotonic() > quiet_until:
                    progress("comparing", number, len(entries))

        def done(entry: Entry, is_indexed: bool) -> None:
            if is_indexed:
                self._indexed[entry.path] = entry
            progress("indexing", next(numbers), len(pending))

        walk, faults = Walk(cannot_read), Faults(self._home, self._limits, cannot_read)
        found = {entry.path: entry for entry in walk.images(self._folder)}
        for path in faults.repeat(found):
            del found[path]
        vectors = self._open_model()[1] if encode and found else None
        pending: dict[str, Entry] = {}
        for store in filter(None, (vectors, self._sketches)):
            changed, unseen = store.differences(found, walk.folders)
            # Sketches are stored along with vectors.
            if not changed and not unseen:
                break
            pending |= {entry.path: entry for entry in store.follow(changed, unseen, walk.folders, compared)}
        indexed = found.copy()
        for path in pending:
            del indexed[path]
        self._prefixes, self._found, self._indexed = prefixes(walk.folders), found, indexed
        self._paths_by_id = {}
        if pending:
            progress("indexing", 0, len(pending))
            numbers = count(1)
            # In no order, so that two processes share the work, and the estimate holds for the whole folder.
            entries = until_stopped(random.sample(list(pending.values()), len(pending)))
            run = Indexing(self._sketches, vectors, lambda: self._session("image"), faults, done)
            run.run(entries, self._limits)

    def picture(self, id: str) -> Picture:
        """Raises NOT_FOUND unless it is indexed and in this folder."""
        if not (paths := self._paths_by_id):
            paths = self._paths_by_id = {picture_of(entry).id: path for path, entry in self._found.items()}
        if not (entry := self._indexed.get(paths.get(id, ""))):
            raise ServiceError(Code.NOT_FOUND, "no indexed picture has that id")
        return picture_of(entry)

    def listing(self, limit: int) -> list[Picture]:
        """The indexed pictures, from the one modified last."""
        entries = sorted(self._indexed.copy().values(), key=lambda entry: -Stamp.parse(entry.stamp).modified)
        return list(map(picture_of, entries[:limit]))

    def vector(
        self,
        query: Query,
        plus: Sequence[Query],
        minus: Sequence[Query],
        was_cut: Callable[[str], None] = _ignore,
    ) -> Vector:
        """What `search` looks for."""

        def encode(part: Query) -> Vector:
            return self._encode(part, was_cut) * (1 if isinstance(part, str) else _PHOTO_WEIGHT)

        total = sum(map(encode, (query, *plus))) - sum(map(encode, minus))
        if (length := np.linalg.norm(total)) < 0.01:
            raise ServiceError(Code.INVALID, "what is taken away cancels the query")
        return np.asarray(total / length)

    def search(
        self, query: Query | Vector, limit: int, plus: Sequence[Query] = (), minus: Sequence[Query] = ()
    ) -> list[tuple[Picture, float]]:
        """The best of the pictures indexed so far, with their cosines."""
        vector = query if isinstance(query, np.ndarray) else self.vector(query, plus, minus)
        store, indexed, best = self._open_model()[1], self._indexed, []
        for prefix in self._prefixes:
            # The store also has files that the walk did not find, such as those of an unmounted disk.
            for asked in (limit * 4**power for power in count()):
                matches = store.search(vector, asked, prefix=prefix)
                present = [
                    (picture_of(indexed[path]), cosine) for path, cosine, _ in matches if path in indexed
                ]
                if len(present) >= limit or len(matches) < asked:
                    break
            best += present
        return sorted(best, key=lambda match: (-match[1], match[0].name))[:limit]

    def duplicates(self, progress: Progress = _ignore) -> list[list[Picture]]:
        """Groups of copies among the pictures indexed so far, each with its best first. It may take a while."""
        indexed = self._indexed.copy()
        copies, groups = Copies(self._sketches, self._prefixes, indexed), []
        with (
            closing(Squares(SIDE, self._limits)) as squares,
            closing(
                in_threads(lambda each: copies.groups(each, squares), clusters := copies.clusters())
            ) as done,
        ):
            for number, (_, found) in enumerate(done, 1):
                groups += [[picture_of(indexed[path]) for path in paths] for paths in found]
                progress("comparing", number, len(clusters))
        return sorted(groups, key=lambda group: group[0].name)

    def _encode(self, query: Query, was_cut: Callable[[str], None]) -> Vector:
        if isinstance(query, Picture):
            if record := self._open_model()[1].get(query.path):
                return record.vector
            query = Path(query.path)
        is_text = isinstance(query, str)
        (encoded,) = self._session("text" if is_text else "image").stream([Text(query) if is_text else query])
        if encoded.vector is None:
            raise ServiceError(Code.INVALID, f"the query: {encoded.error}")
        if encoded.truncated:
            was_cut(str(query))
        return encoded.vector

    def _session(self, tower: Tower) -> Session:
        with self._locks[tower]:
            if tower not in self._sessions:
                self._sessions[tower] = self._opened.enter_context(self._connect([tower]))
        if self._model and self._sessions[tower].info().fingerprint != self._model[0].fingerprint:
            raise ServiceError(Code.UNAVAILABLE, "the server has changed its model: start again")
        return self._sessions[tower]

    def _open_model(self) -> tuple[ModelInfo, FileStore]:
        with self._locks["model"]:
            if not self._model:
                info = self._session("image" if "image" in self._sessions else "text").info()
                owner = Owner(info.model, info.fingerprint, info.dimensions)
                self._model = (
                    info,
                    FileStore(self._home / f"{quote(info.fingerprint, safe='')}.sqlite", owner),
                )
                self._opened.callback(self._model[1].close)
            return self._model


def picture_of(entry: Entry) -> Picture:
    file = to_blob(f"{entry.path}\0{Stamp.parse(entry.stamp).status}")
    return Picture(hashlib.blake2b(file, digest_size=12).hexdigest(), entry.name, entry.path)
