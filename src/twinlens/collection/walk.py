"""Finds the images in a folder."""

import os
import stat
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

from twinlens.collection.entries import Entry, Stamp
from twinlens.collection.npz import UNFINISHED_FOLDERS
from twinlens.wire.errors import ServiceError
from twinlens.wire.suffixes import has_image_suffix

# No server takes more, and the client would read it all to find that out.
_LARGEST_FILE = 512 << 20
# Hidden files, macOS's resource forks, and the thumbnails of Synology's file servers.
HOUSEKEEPING = (".", "@eaDir")


class Walk:
    def __init__(self, cannot_read: Callable[[str, object], None]) -> None:
        # The real paths of the named and linked folders that had images.
        self.folders: list[Path] = []
        # Folders' other files, by ending.
        self.skipped: Counter[str] = Counter()
        self._cannot_read = cannot_read

    def images(self, named: Path) -> Iterator[Entry]:
        # Links wait for the real folders, so that a folder that is reached both ways goes by its own name.
        tops, seen = [named], set[Path]()
        for top in tops:
            folders, entry = [top], None
            while folders:
                if (real := (folder := folders.pop()).resolve()) not in seen:
                    seen.add(real)
                    for entry in self._scan(folder, real, folders, tops):
                        yield entry
            if entry:
                self.folders.append(top.resolve())

    def _scan(self, folder: Path, real: Path, folders: list[Path], links: list[Path]) -> Iterator[Entry]:
        prefix = "" if folder == Path() else os.path.join(folder, "")  # noqa: PTH118
        real_prefix = os.path.join(real, "")  # noqa: PTH118
        try:
            with ExitStack() as opened:
                # By descriptor, so that the system does not look the whole path up again for each file.
                opened.callback(os.close, descriptor := os.open(real, os.O_RDONLY | os.O_DIRECTORY))
                for found in opened.enter_context(os.scandir(descriptor)):
                    name = found.name
                    path = real_prefix + name
                    if name.startswith(HOUSEKEEPING):
                        self.skipped["hidden"] += 1
                    elif os.path.isdir(path) if found.is_symlink() else found.is_dir():  # noqa: PTH112
                        if not name.endswith(UNFINISHED_FOLDERS):
                            (links if found.is_symlink() else folders).append(folder / name)
                    elif has_image_suffix(name) or ("." not in name and looks_like_image(path)):
                        try:
                            yield Entry(prefix + name, path, _file_stamp(found))
                        except ValueError as error:
                            self._cannot_read(prefix + name, error)
                    else:
                        self.skipped[Path(name).suffix.lower()[:6] or "with no ending"] += 1
        except OSError as error:
            self._cannot_read(str(folder), error.strerror)


def image_stamp(path: str, hint: str = "") -> Stamp:
    """Raises ValueError, with the cause, for a file that is not worth sending. `hint` follows "not an image"."""
    stamp = Stamp.parse(_file_stamp(Path(path)))
    if not looks_like_image(path):
        raise ValueError(f"not an image{hint}")
    return stamp


def _file_stamp(file: Path | os.DirEntry[str]) -> str:
    try:
        status = file.stat()
    except OSError as error:
        raise ValueError(error.strerror) from None
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("a folder" if stat.S_ISDIR(status.st_mode) else "not a regular file")
    if not status.st_size:
        raise ValueError("the file is empty")
    if status.st_size > _LARGEST_FILE:
        raise ValueError(f"larger than {_LARGEST_FILE >> 20} MiB")
    return Stamp.text_of(status)


def looks_like_image(name: str) -> bool:
    if has_image_suffix(name):
        return True
    if not os.path.isfile(name):  # noqa: PTH113  (opening a FIFO would wait for ever)
        return False
    from twinlens.inputs.formats import identify

    try:
        with Path(name).open("rb") as file:
            identify(file.read(512))
    except (OSError, ServiceError):
        return False
    return True
