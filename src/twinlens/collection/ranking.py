"""The cosines of stored and newly encoded candidates to one query."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from twinlens.collection.entries import Entry
from twinlens.collection.npz import Saved

Floats = NDArray[np.float32]


class Candidates:
    """With `only`, just those of that kind. Held as columns: an `Entry` for each would double a query's time."""

    def __init__(self, saved: Sequence[Saved], only: str | None) -> None:
        self._saved = saved
        self._only = only
        self.names = [name for each in saved for name in each.column("names")]
        self.paths = [path for each in saved for path in each.column("paths")]
        kinds = {"image" if is_image else "text" for is_image in set(map(bool, self.paths))}
        self.stored_kinds = kinds & {only} if only else kinds

    def named(self, row: int) -> tuple[str, str]:
        return self.names[row], self.paths[row]

    def compare(self, query: Floats, encoded: Iterable[tuple[Entry, Floats]]) -> tuple[list[int], Floats]:
        """Rows of `names` and `paths`, and their cosines. One that is given twice has its latest vector."""
        cosines = [block @ query for each in self._saved for block in each.blocks("vectors")]
        keys = self.paths.copy()
        if "text" in self.stored_kinds:
            keys = [entry.key for each in self._saved for entry in each.entries()]
        for entry, vector in encoded:
            self.names.append(entry.name)
            self.paths.append(entry.path)
            keys.append(entry.key)
            cosines.append(vector @ query)
        rows = list(dict(zip(keys, range(len(keys)), strict=True)).values())
        if self._only:
            rows = [row for row in rows if bool(self.paths[row]) == (self._only == "image")]
        return rows, np.hstack([np.empty(0, np.float32), *cosines])[rows]
