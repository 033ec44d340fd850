"""The file formats of data sets. Each reader gives a file's rows one at a time, as cells by column name."""

import csv
import json
import tarfile
from collections.abc import Callable, Collection, Iterator
from itertools import chain, groupby, islice, repeat
from pathlib import Path
from typing import Any

from twinlens.collection.columns import SAMPLE_ROWS, TAR_IMAGE, TAR_KEY, is_known
from twinlens.wire.suffixes import has_image_suffix

# A string stands for a row that cannot be read, and says why.
Cells = dict[str, Any] | str
# Takes the columns whose content is needed and those that the user named. With none needed, it surveys the file:
# every column name and row turns up, but past the first `SAMPLE_ROWS` rows the cells may be left out.
Reader = Callable[[Path, Collection[str], Collection[str]], Iterator[Cells]]
# What readers raise for a file that is unreadable or damaged. pyarrow's errors derive from these.
DAMAGE = (OSError, ValueError, NotImplementedError, tarfile.TarError)

_BUFFER = 1 << 20
_LONGEST_CELL = 64 << 20


def parquet_batches(path: Path, columns: Collection[str] | None, rows: int) -> Iterator[Any]:
    import pyarrow.parquet as pq

    # Without a buffer, a column of a whole row group is read at once.
    options = {"buffer_size": _BUFFER, "pre_buffer": False, "page_checksum_verification": True}
    with path.open("rb") as file:
        yield from pq.ParquetFile(file, **options).iter_batches(rows, columns=columns, use_threads=False)


def _parquet(path: Path, needed: Collection[str], _: Collection[str]) -> Iterator[Cells]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    if needed:
        yield from (
            row for batch in parquet_batches(path, list(needed), SAMPLE_ROWS) for row in batch.to_pylist()
        )
        return
    with path.open("rb") as file:
        about = pq.ParquetFile(file)
    # Python's dates do not reach as far as Arrow's.
    names = [field.name for field in about.schema_arrow if not pa.types.is_temporal(field.type)]
    sample = chain(islice(_parquet(path, names, ()), SAMPLE_ROWS) if names else (), repeat({}))
    yield from islice(sample, about.metadata.num_rows)


def _webdataset(path: Path, needed: Collection[str], _: Collection[str]) -> Iterator[Cells]:
    """A row is a run of files whose names are the same up to the first dot. What follows it is the column."""

    def files() -> Iterator[tuple[str, str, tarfile.TarInfo]]:
        while member := archive.next():
            # tarfile would keep every header.
            archive.members.clear()  # type: ignore[attr-defined]
            folder, slash, name = member.name.removeprefix("./").rpartition("/")
            stem, _, ending = name.partition(".")
            if member.isfile() and stem and ending:
                yield folder + slash + stem, ending.lower(), member

    with path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
        for key, group in groupby(files(), lambda found: found[0]):
            members = {ending: member for _, ending, member in group}
            # Shards mix formats, so a row's only picture also goes by one name.
            if len(pictures := [ending for ending in members if has_image_suffix(f".{ending}")]) == 1:
                members[TAR_IMAGE] = members[pictures[0]]
            cells: dict[str, Any] = {TAR_KEY: key} | {ending: each.name for ending, each in members.items()}
            for column in members.keys() & needed:
                file.seek(members[column].offset_data)
                cells[column] = file.read(members[column].size)
            yield cells


def _json_lines(path: Path, *_: Collection[str]) -> Iterator[Cells]:
    # Numbers stay as written, since they may be ids.
    decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None).decode
    for number, line in enumerate(_lines(path), 1):
        if line := line.strip():
            try:
                cells = decode(line)
            except (ValueError, RecursionError):
                cells = None
            yield cells if isinstance(cells, dict) else f"line {number} is not a JSON object"


def _csv(path: Path, _: Collection[str], named: Collection[str]) -> Iterator[Cells]:
    csv.field_size_limit(_LONGEST_CELL)
    delimiter, start = _find_header(list(islice(_lines(path), 50)), named)
    reader = csv.reader(
        islice(_lines(path), start, None), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    rows = ([cell.strip() for cell in row] for row in reader)
    header: list[str] = []
    line = 1
    try:
        for row in filter(any, rows):
            if not header:
                header = row
                columns = [f"{name} (again)" if name in row[:at] else name for at, name in enumerate(row)]
                if any(map(has_image_suffix, row)):
                    raise ValueError("it has no header: add a first line that names the columns")
            elif any(row[len(header) :]):
                yield f"line {start + line} has more cells than the header: put a cell with {delimiter!r} in quotes"
            # Joining files repeats the header.
            elif row != header:
                yield dict(zip(columns, chain(row, repeat("")), strict=False))
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"from line {start + line}, {error}: check the quotes there") from None


def _find_header(lines: list[str], named: Collection[str]) -> tuple[str, int]:
    """The delimiter, and the number of lines above the header, which is the first to name the most columns."""

    def merit(delimiter: str, at: int) -> tuple[int, int, int]:
        cells = [
            cell.strip() for cell in next(csv.reader([lines[at]], delimiter=delimiter, skipinitialspace=True))
        ]
        return sum(is_known(cell, named) for cell in set(cells)), -at, len(cells)

    choices = [(delimiter, at) for delimiter in ",;\t|" for at in range(len(lines))]
    return max(choices, key=lambda choice: merit(*choice), default=(",", 0))


def _lines(path: Path) -> Iterator[str]:
    from ftfy import guess_bytes

    with path.open("rb") as file:
        sample = next((line for line in file if not line.isascii()), b"")
    try:
        # A line of UTF-16 may end in the middle of a character.
        with path.open(encoding=guess_bytes(sample + b"\0" * (len(sample) % 2))[1], newline="") as text:
            yield from (line.lstrip("\ufeff") for line in text)
    except UnicodeError:
        raise ValueError("it mixes encodings, or is damaged: save it as UTF-8 text") from None


# A folder's shards are those of the first of these kinds that it has. Lesser kinds often hold metadata beside them.
READERS: dict[str, Reader] = {
    ".tar": _webdataset,
    ".parquet": _parquet,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".csv": _csv,
    ".tsv": _csv,
}
