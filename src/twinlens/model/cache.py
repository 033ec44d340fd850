"""Cache entries, which one process builds while others wait, and small records. Both carry checksums."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

from twinlens.wire.errors import Code, ServiceError

log = logging.getLogger(__name__)

# Raise this when anything stored changes in layout or meaning.
FORMAT = "v1"
SIZES, _CHECKSUMS = "manifest.json", "checksums"
# Says, by its name, whether a file's content is to be checked as well as its size.
Wanted = Callable[[str], bool]
# A graph's weights may have been dropped to save space. They are missed only when they are wanted.
WEIGHTS = ".weights"
# While the cache has a file of this name, none is dropped.
KEEP_GRAPHS = "keep-graphs"


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def checksum(path: Path, algorithm: Any = xxhash.xxh3_64) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def find_damage(entry: Path, wanted: Wanted = bool) -> Path | None:
    """The first file of `entry` that is missing or not as it was built."""
    path, checksums = entry / _CHECKSUMS, recall(entry / _CHECKSUMS)
    # twinlens 0.1 kept only sizes. Its entries are built again, except where they cannot be.
    if not checksums and (path.exists() or is_writable(entry)):
        return path
    with suppress(OSError, ValueError, KeyError):
        for name, size in json.loads((path := entry / SIZES).read_bytes()).items():
            if (path := entry / name).suffix == WEIGHTS and not (wanted(name) or path.exists()):
                continue
            if path.stat().st_size != size:
                return path
            if checksums and wanted(name) and checksum(path) != checksums[name]:
                return path
        return None
    return path


def ensure(entry: Path, build: Callable[[Path], None], wanted: Wanted = bool) -> Path:
    """Return the folder `entry`, which `build` fills first if it is missing or damaged."""
    if not (damaged := find_damage(entry, wanted)):
        return entry
    with locked(entry, f"{damaged} is damaged, and " if damaged.exists() else ""):
        if damaged := find_damage(entry, wanted):
            if damaged.exists():
                log.warning("%s is damaged, and will be built again", damaged)
                damaged.unlink()  # should the build fail, any later start sees this without reading it
            draft = entry.with_name(f"{entry.name}.draft")
            shutil.rmtree(draft, ignore_errors=True)
            try:
                draft.mkdir()
                build(draft)
                files = list(draft.iterdir())
                (draft / SIZES).write_text(json.dumps({path.name: path.stat().st_size for path in files}))
                remember(draft / _CHECKSUMS, {path.name: checksum(path) for path in files})
                # File by file, since other entries may lie inside this one, and be in use.
                entry.mkdir(exist_ok=True)
                for path in entry.iterdir():
                    if not (path.is_dir() or path.suffix == ".lock" or (draft / path.name).exists()):
                        path.unlink()  # of an earlier build
                for path in (*files, draft / SIZES, draft / _CHECKSUMS):
                    path.replace(entry / path.name)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    return entry


@contextmanager
def locked(entry: Path, reason: str = "") -> Iterator[None]:
    """Hold the right to write `entry`. The system frees the lock if its holder dies."""
    from filelock import FileLock

    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_name(f"{entry.name}.lock")):
            yield
    except OSError as error:
        raise ServiceError(
            Code.SETUP,
            f"{reason}twinlens cannot write {entry}: {error.strerror or error}; "
            "the cache needs a writable folder with free space",
        ) from error


def keep_graphs(cache_dir: Path) -> None:
    with locked(marker := cache_dir.expanduser() / FORMAT / KEEP_GRAPHS):
        marker.touch()


def is_writable(folder: Path) -> bool:
    return os.access(folder, os.W_OK)


def recall(record: Path) -> Any:
    """What `remember` stored, or None if that is missing or damaged."""
    with suppress(OSError, ValueError):
        text, _, stored = record.read_text().partition("\n")
        if stored == digest(text) or not (stored or is_writable(record.parent)):  # as in `find_damage`
            return json.loads(text)
    return None


def remember(record: Path, value: object) -> None:
    """Store something that can be worked out again, if the cache can be written."""
    draft, text = record.with_name(f"{record.name}.{os.urandom(4).hex()}"), json.dumps(value)
    with suppress(OSError):
        record.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(f"{text}\n{digest(text)}")
        draft.replace(record)
