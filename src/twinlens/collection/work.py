"""The inputs of one `twinlens embed`, less what its output already holds."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from twinlens.collection.columns import Columns
from twinlens.collection.datasets import Table, tables_in
from twinlens.collection.output import Output
from twinlens.collection.rows import Report, Row
from twinlens.collection.sources import Sources
from twinlens.collection.tables import DAMAGE
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.items import Modality


class Work:
    def __init__(self, sources: Sources, output: Output, report: Report) -> None:
        self.tables: list[Table] = []
        self.kinds: set[Modality] = set()
        self._sources, self._output, self._report = sources, output, report
        self._done: set[Table] = set()
        self._resuming = not output.is_empty()

    def add(self, names: Iterable[str], given: Columns, *, literal: bool) -> None:
        paths: dict[Path, Path] = {}
        for name in names:
            if not (found := tables_in(name, given, self._output.path)):
                self._sources.add_path(name, literal=literal)
            paths |= {path.resolve(): path for path in found}
        if given != Columns() and not paths:
            raise ServiceError(Code.INVALID, "a column is named, but no input is a table")
        for path in paths.values():
            with self._reading(path):
                self.tables += filter(len, [Table(path, given, self._output.path)])
        for table in self.tables:
            if len(table.kinds) > 1 and not self._output.has_rows:
                cause = f"{table.path} has images and texts, and an .npz holds one vector for each row"
                raise ServiceError(Code.INVALID, f"{cause}: write a .parquet, or pass --text-column ''")
        self.kinds = self._sources.kinds.union(*(table.kinds for table in self.tables))

    def compare(self) -> tuple[int, int]:
        """Brings the output in step with the inputs. Returns how many of these are done, and how many are left."""
        changes = self._output.changes
        done = self._sources.drop(lambda entry: bool(entry.stamp) and changes.reuse(entry))
        for folder in self._sources.folders:
            changes.drop_missing(folder)
        left = len(self._sources)
        for table in self.tables:
            reused = 0
            if self._resuming:
                # `rows` reports it.
                with suppress(*DAMAGE):
                    for row in table.rows():
                        reused += self._output.reuse_row(row.entry)
                self._output.end_table(table.key, len(table))
            if reused == len(table):
                self._done.add(table)
            done, left = done + reused, left + len(table) - reused
        return done, left

    def rows(self) -> Iterator[Row]:
        yield from self._sources.rows()
        for table in self.tables:
            with self._reading(table.path):
                for row in () if table in self._done else table.rows():
                    if not (self._resuming and self._output.reuse_row(row.entry)):
                        yield row

    @contextmanager
    def _reading(self, path: Path) -> Iterator[None]:
        """One damaged shard does not stop the others."""
        try:
            yield
        except DAMAGE as error:
            self._report.cannot_read(str(path), getattr(error, "strerror", None) or error)
