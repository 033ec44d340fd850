"""Cache entries that appear whole or not at all, and that one process builds while others wait."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from twinlens.wire.errors import Code, ServiceError

# Raise this when anything stored changes in layout or meaning.
FORMAT = "v1"
_MANIFEST = "manifest.json"


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def is_whole(entry: Path) -> bool:
    sizes = recall(entry / _MANIFEST)
    try:
        return bool(sizes) and all((entry / name).stat().st_size == size for name, size in sizes.items())
    except OSError:
        return False


def ensure(entry: Path, build: Callable[[Path], None]) -> Path:
    """Return the folder `entry`, which `build` fills first unless it is already whole."""
    if is_whole(entry):
        return entry
    with locked(entry):
        if not is_whole(entry):
            draft = entry.with_name(f"{entry.name}.draft")
            shutil.rmtree(draft, ignore_errors=True)
            try:
                draft.mkdir()
                build(draft)
                sizes = {path.name: path.stat().st_size for path in draft.iterdir()}
                (draft / _MANIFEST).write_text(json.dumps(sizes))
                shutil.rmtree(entry, ignore_errors=True)
                draft.rename(entry)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    return entry


@contextmanager
def locked(entry: Path) -> Iterator[None]:
    """Hold the right to write `entry`. The system frees the lock if its holder dies."""
    from filelock import FileLock

    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_name(f"{entry.name}.lock")):
            yield
    except OSError as error:
        raise ServiceError(
            Code.SETUP,
            f"cannot write {entry}: {error.strerror or error}; "
            "the cache needs a writable folder with free space",
        ) from error


def is_writable(folder: Path) -> bool:
    return os.access(folder, os.W_OK)


def recall(note: Path) -> Any:
    """What `remember` stored, or None."""
    try:
        return json.loads(note.read_bytes())
    except (OSError, ValueError):
        return None


def remember(note: Path, value: object) -> None:
    """Store something that can be worked out again, if the cache can be written."""
    draft = note.with_name(f"{note.name}.{os.urandom(4).hex()}")
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(value))
        draft.replace(note)
