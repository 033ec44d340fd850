"""A data set's files, and their cells as rows to encode."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from xxhash import xxh3_128_hexdigest

import twinlens
from twinlens.collection.columns import SAMPLE_ROWS, Columns, choose
from twinlens.collection.entries import Entry, Stamp
from twinlens.collection.rows import Row
from twinlens.collection.tables import READERS, Cells
from twinlens.collection.walk import HOUSEKEEPING, Walk, image_stamp
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.items import BASE64_IMAGE, URL, Modality, well_formed
from twinlens.wire.uris import is_data_uri


def tables_in(name: str, given: Columns, output: Path) -> list[Path]:
    """The table that an argument names, or a folder's shards. Its images come first, unless a column is named."""
    named = Path(name)
    if not os.path.isdir(name):  # noqa: PTH112  (Path("") would be the current folder)
        if named.resolve() == output.resolve():
            raise ServiceError(Code.INVALID, f"{name} is both an input and the output")
        return [named] if named.suffix.lower() in READERS else []
    if given == Columns() and any(Walk(lambda *_: None).images(named)):
        return []
    found: dict[str, list[Path]] = {suffix: [] for suffix in READERS}
    for path in named.rglob("*"):
        # Spark's and Hadoop's own files start with an underscore.
        hidden = any(part.startswith((*HOUSEKEEPING, "_")) for part in path.relative_to(named).parts)
        if path.suffix.lower() in found and not (
            hidden or path.is_dir() or path.resolve() == output.resolve()
        ):
            found[path.suffix.lower()].append(path)
    return sorted(next(filter(None, found.values()), []))


class Table:
    """Opening it goes through the file once, so that mistakes show before the model starts."""

    def __init__(self, path: Path, given: Columns, output: Path) -> None:
        self.path = path
        # A row is known by this and its number. It is relative, and so is never taken for a photo's path.
        self.key = quote(os.fsencode(os.path.relpath(path.resolve(), output.resolve().parent)))
        self._read, self._named = READERS[path.suffix.lower()], list(filter(None, given))
        if path.exists() and not path.is_file():
            raise ValueError("not a regular file")
        columns: dict[str, None] = {}
        sample: list[dict[str, Any]] = []
        self._count = 0
        for cells in self._read(path, (), self._named):
            self._count += 1
            if not isinstance(cells, str):
                columns |= dict.fromkeys(cells)
                sample += [cells] * (len(sample) < SAMPLE_ROWS)
        if self._count and not columns:
            raise ValueError(next(self._read(path, (), self._named)) or "it has no columns")
        self.columns = choose(str(path), list(columns), sample, given) if columns else Columns()
        kinds: tuple[Modality, ...] = ("image", "text")
        self.kinds = {kind for kind in kinds if getattr(self.columns, kind)}

    def __len__(self) -> int:
        return self._count

    def rows(self) -> Iterator[Row]:
        for number, cells in enumerate(
            self._read(self.path, set(filter(None, self.columns)), self._named), 1
        ):
            yield self._row(number, cells)

    def _row(self, number: int, cells: Cells) -> Row:
        error, cells = (cells, {}) if isinstance(cells, str) else ("", cells)
        image, text, name = (cells.get(column) if column else None for column in self.columns)
        file = image.get("path") if isinstance(image, Mapping) else image
        if name in (None, "", b""):
            name = (
                file if isinstance(file, str) and file and not _is_inline(file) else f"{self.path}#{number}"
            )
        items: dict[str, Any] = {}
        stamps = []
        for kind, cell in (("image", image), ("text", text)):
            try:
                if kind in self.kinds and (found := self._image(cell) if kind == "image" else _text(cell)):
                    items[kind] = found[0]
                    stamps.append(found[1])
            except ValueError as cause:
                error = error or well_formed(str(cause))
        key = f"{self.key}#{number}"
        error = error or ("" if items else "the row has no text")
        stamp = Stamp(key, str(number), "" if error else xxh3_128_hexdigest(" ".join(stamps).encode()))
        name = name.decode(errors="backslashreplace") if isinstance(name, bytes) else well_formed(str(name))
        return Row(Entry(name, key, str(stamp)), f"{self.path}, row {number} ({name[:100]})", items, error)

    def _image(self, cell: Any) -> tuple[Any, str]:
        """The client's item, and what changes when the image does."""
        if isinstance(cell, Mapping):
            cell = cell.get("bytes") or cell.get("path")
        if not cell:
            raise ValueError("the row has no image")
        if isinstance(cell, bytes):
            return cell, xxh3_128_hexdigest(cell)
        if not isinstance(cell, str):
            raise ValueError(f"an image is bytes or a path, not a {type(cell).__name__}")
        if _is_inline(cell) or URL.match(cell):
            return {"image": cell}, xxh3_128_hexdigest(cell.encode())
        path = self.path.parent / cell
        if "\\" in cell and not os.path.exists(path):  # noqa: PTH110  (Path raises for a long name)
            path = self.path.parent / cell.replace("\\", "/")
        try:
            return path, image_stamp(str(path)).status
        except ValueError as cause:
            raise ValueError(f"{str(path)[:1000]}: {cause}") from None


def _text(cell: Any) -> tuple[Any, str] | None:
    text = cell.decode("utf-8-sig") if isinstance(cell, bytes) else cell
    if not isinstance(text, str | None):
        raise ValueError(f"a text is a string, not a {type(text).__name__}")
    text = well_formed(text or "").strip()
    return (twinlens.Text(text), Entry.of_text(text).stamp) if text else None


def _is_inline(cell: str) -> bool:
    return is_data_uri(cell) or bool(BASE64_IMAGE.match(cell))
