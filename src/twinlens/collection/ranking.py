"""The cosines of stored and newly encoded candidates to one query."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from twinlens.collection.entries import Entry
from twinlens.collection.npz import Saved

if TYPE_CHECKING:
    from twinlens.client.results import Vector


class Candidates:
    """With `only`, just those of that kind. One that is given twice counts once, with its latest vector."""

    def __init__(self, saved: Sequence[Saved], only: str | None) -> None:
        self._saved = saved
        self._only = only
        self._entries = [entry for each in saved for entry in each.entries()]
        self.stored_kinds = {kind for kind in {entry.kind for entry in self._entries} if only in (None, kind)}

    def compare(
        self, query: "Vector", encoded: Iterable[tuple[Entry, "Vector"]]
    ) -> tuple[list[Entry], NDArray[np.float32]]:
        entries = self._entries.copy()
        cosines = [block @ query for each in self._saved for block in each.blocks("vectors")]
        for entry, vector in encoded:
            entries.append(entry)
            cosines.append(vector @ query)
        latest = {entry.key: row for row, entry in enumerate(entries) if self._only in (None, entry.kind)}
        rows = list(latest.values())
        return [entries[row] for row in rows], np.hstack([np.empty(0, np.float32), *cosines])[rows]
