"""Reads new and changed files into the stores, and remembers those that cannot be read."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice, tee
from pathlib import Path

from twinlens.client.session import Session
from twinlens.collection.duplicates import SKETCH_SIDE, sketch
from twinlens.collection.entries import Entry
from twinlens.collection.file_store import FileStore
from twinlens.collection.pixels import Squares
from twinlens.index import Record
from twinlens.model import cache
from twinlens.pipeline.settings import Limits
from twinlens.system.threads import in_threads
from twinlens.wire.errors import Code, ServiceError

# The cause may pass: a decoder that ran out of time on a busy machine, or an older twinlens.
_FAULT_SECONDS = 24 * 3600
# Small requests, so that an interruption wastes little.
_BATCH = 8
_WRITE_SECONDS = 0.5


class Faults:
    """Files that could not be decoded. They are tried again when they change, the limits do, or a day has passed."""

    def __init__(self, folder: Path, limits: Limits, tell: Callable[[str, object], None]) -> None:
        self._record, self._tell = folder / f"unreadable-{limits.max_pixels}-{limits.stall_timeout:g}", tell
        known = cache.recall(self._record) or {}
        self._known = {path: fault for path, fault in known.items() if time.time() < fault[2]}

    def repeat(self, found: Mapping[str, Entry]) -> Iterator[str]:
        """Tells again of the files that are known to be unreadable, and gives their paths."""
        for path, (stamp, cause, _) in self._known.items():
            if path in found and found[path].stamp == stamp:
                self._tell(found[path].name, cause)
                yield path

    def add(self, entry: Entry, error: Exception | None) -> None:
        self._tell(entry.name, getattr(error, "strerror", error))
        if isinstance(error, ServiceError) and error.code in (Code.INVALID, Code.TOO_LARGE):
            self._known[entry.path] = entry.stamp, str(error), time.time() + _FAULT_SECONDS

    def save(self) -> None:
        cache.remember(self._record, self._known)


@dataclass
class Indexing:
    """One run. With no store for `vectors` it only sketches, and needs no model."""

    sketches: FileStore
    vectors: FileStore | None
    session: Callable[[], Session]
    faults: Faults
    # Is given each file once, with whether it is now indexed.
    done: Callable[[Entry, bool], None]

    def __post_init__(self) -> None:
        self._unwritten: list[tuple[Entry, Record, Record | None]] = []
        self._written_at = time.monotonic()

    def run(self, entries: Iterable[Entry], limits: Limits) -> None:
        try:
            with (
                closing(Squares(SKETCH_SIDE, limits)) as squares,
                closing(in_threads(lambda entry: self._read(entry, squares), entries)) as read,
            ):
                self._encode(self._lacking_vectors(read))
        finally:
            self.faults.save()
            self._write()

    def _read(self, entry: Entry, squares: Squares) -> Record | Exception:
        try:
            return self.sketches.current(entry) or sketch(entry, squares)
        except (OSError, ServiceError) as error:
            return error

    def _lacking_vectors(
        self, read: Iterable[tuple[Entry, Record | Exception]]
    ) -> Iterator[tuple[Entry, Record]]:
        for entry, sketched in read:
            if isinstance(sketched, Exception):
                self._fail(entry, sketched)
            # Another process may have got there first.
            elif self.vectors is None or self.vectors.current(entry):
                self._keep(entry, sketched, None)
            else:
                yield entry, sketched

    def _encode(self, files: Iterator[tuple[Entry, Record]]) -> None:
        # The image tower is loaded only for a file that is known to be good.
        if not (first := list(islice(files, 1))):
            return
        ahead, behind = tee(chain(first, files))
        session = self.session()
        session.batch_size = _BATCH
        with closing(session.stream(Path(entry.path) for entry, _ in ahead)) as embeddings:
            for embedding, (entry, sketched) in zip(embeddings, behind, strict=True):
                if embedding.vector is None:
                    self._fail(entry, embedding.error)
                else:
                    tags = {"stamp": sketched.tags["stamp"]}
                    self._keep(entry, sketched, Record(entry.path, embedding.vector, tags))

    def _fail(self, entry: Entry, error: Exception | None) -> None:
        self.faults.add(entry, error)
        self.done(entry, False)

    def _keep(self, entry: Entry, sketched: Record, encoded: Record | None) -> None:
        self._unwritten.append((entry, sketched, encoded))
        if time.monotonic() > self._written_at + _WRITE_SECONDS:
            self._write()

    def _write(self) -> None:
        self.sketches.put(sketched for _, sketched, _ in self._unwritten)
        if self.vectors:
            self.vectors.put(encoded for _, _, encoded in self._unwritten if encoded)
        written, self._unwritten, self._written_at = self._unwritten, [], time.monotonic()
        for entry, _, _ in written:
            self.done(entry, True)
