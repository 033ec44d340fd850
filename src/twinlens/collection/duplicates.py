"""Groups of copies. Stored sketches propose them, and the files' own pixels decide."""

import io
import os
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from twinlens.collection.entries import Entry, Stamp
from twinlens.collection.file_store import FileStore
from twinlens.collection.pixels import Floats, Squares, is_same_picture
from twinlens.index import Owner, Record
from twinlens.wire.errors import ServiceError

# A sketch is a picture's brightness in a square of this side.
SKETCH_SIDE = 16
SKETCHES = Owner("sketches", "sketches-1", SKETCH_SIDE**2 + 1)
# The levels, out of 255, by which the sketches of copies may differ: in their means, and in any one cell.
_MEAN_TOLERANCE, _CELL_TOLERANCE = 6, 16
# A picture is compared with this many others at most, so that a thousand alike take no longer each.
_NEAREST = 4
_BLOCK = 256


class File(NamedTuple):
    # The better copy has the lower one.
    order: tuple[int, ...]
    path: str
    least_side: int


def sketch(entry: Entry, squares: Squares) -> Record:
    """Raises `OSError` or `ServiceError` for a file that cannot be read."""
    # A search with nothing to index need not wait for the readers of every format.
    from twinlens.inputs.formats import identify

    data = Path(entry.path).read_bytes()
    brightness = squares.read(data)[0]
    # Safe in this process, now that a decoder has survived the same bytes.
    with identify(data).open(io.BytesIO(data)) as image:
        # Among copies of one size, a palette has lost the most. Only an original is sure to name its camera.
        grade = 0 if image.mode == "P" else 2 if image.format in ("PNG", "TIFF", "BMP") else 1
        with suppress(Exception):  # damaged EXIF raises any type
            grade += 2 * (ExifTags.Base.Model in Image.Image.getexif(image))
        tags = {"stamp": entry.with_digest(data).stamp, "header": [*image.size, grade]}
    # The store scales vectors to unit length. The last number keeps the scale.
    return Record(entry.path, np.append(brightness, 1), tags)


class Copies:
    """Here a picture is the files with the same bytes, and pictures are numbered from the best."""

    def __init__(self, store: FileStore, prefixes: Sequence[str], wanted: Container[str]) -> None:
        files: defaultdict[str, list[File]] = defaultdict(list)
        sketches = {}
        for prefix in prefixes:
            tags = store.list_tags(prefix)
            for paths, block in store.blocks(prefix):
                for path, cells in zip(paths, block[:, :-1] / block[:, -1:], strict=True):
                    if path in wanted and path in tags:
                        digest = Stamp.parse(tags[path]["stamp"]).digest or path
                        files[digest].append(_described(path, **tags[path]))
                        sketches[digest] = cells
        best_first = sorted(files, key=lambda digest: min(files[digest]))
        self._files = [sorted(files[digest]) for digest in best_first]
        self._sketches = np.array([*map(sketches.get, best_first)], np.float32).reshape(-1, SKETCH_SIDE**2)

    def clusters(self) -> list[list[int]]:
        """Pictures that may be copies of each other. Each is with the better one whose sketch is nearest."""
        first_of = list(range(len(self._files)))
        clusters = defaultdict(list)
        for picture, better in sorted(self._nearest_better()):
            first_of[picture] = first_of[better]
        for picture, first in enumerate(first_of):
            clusters[first].append(picture)
        return [each for each in clusters.values() if len(each) > 1 or len(self._files[each[0]]) > 1]

    def groups(self, cluster: list[int], squares: Squares) -> list[list[str]]:
        """Every picture in a group is a copy of its first, so groups do not chain."""

        @lru_cache(4 * _NEAREST)
        def pixels(picture: int) -> Floats:
            return squares.read(Path(self._files[picture][0].path).read_bytes())

        def are_copies(*pair: int) -> bool:
            least_side = min(self._files[picture][0].least_side for picture in pair)
            # A file may have gone since it was sketched.
            with suppress(OSError, ServiceError):
                return is_same_picture(pixels(pair[0]), pixels(pair[1]), least_side)
            return False

        groups: dict[int, list[File]] = {}
        for picture in cluster:
            firsts = list(groups)
            distances = abs(self._sketches[firsts] - self._sketches[picture]).max(axis=1)
            near = [
                firsts[row] for row in distances.argsort()[:_NEAREST] if distances[row] <= _CELL_TOLERANCE
            ]
            first = next((first for first in near if are_copies(first, picture)), picture)
            groups.setdefault(first, []).extend(self._files[picture])
        return [paths for files in groups.values() if len(paths := _without_links(files)) > 1]

    def _nearest_better(self) -> Iterator[tuple[int, int]]:
        # In order of brightness, a block of sketches has to meet only those around it.
        order = self._sketches.mean(axis=1).argsort()
        cells = self._sketches[order] - 128
        means, halves = cells.mean(axis=1), (cells**2).sum(axis=1) / 2
        for start in range(0, len(order), _BLOCK):
            block = slice(start, start + _BLOCK)
            around = slice(*means.searchsorted(means[block][[0, -1]] + [-_MEAN_TOLERANCE, _MEAN_TOLERANCE]))
            # Half the squared distance, less a term that is the same along each row.
            distances = halves[around] - cells[block] @ cells[around].T
            np.putmask(distances, order[block, None] <= order[around], np.inf)
            pictures, nearest = order[block], order[around][distances.argmin(axis=1)]
            close = abs(self._sketches[pictures] - self._sketches[nearest]).max(axis=1) <= _CELL_TOLERANCE
            close &= nearest < pictures
            yield from zip(pictures[close].tolist(), nearest[close].tolist(), strict=True)


def _described(path: str, stamp: str, header: list[int]) -> File:
    width, height, grade = header
    file = Stamp.parse(stamp)
    order = (-width * height, -grade, -file.size, file.modified, len(path))
    return File(order, path, min(width, height))


def _without_links(files: list[File]) -> list[str]:
    """A link is no copy of the file that it leads to: deleting that file would lose the picture."""
    paths = {file.path: os.path.realpath(file.path) for file in sorted(files)}
    return list({target: target if target in paths else path for path, target in paths.items()}.values())
