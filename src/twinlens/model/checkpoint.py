"""A model's own files, downloaded or in a user's folder."""

from dataclasses import replace
from pathlib import Path

from twinlens.model import cache, hub
from twinlens.model.failure import as_setup_error
from twinlens.model.readers import find_layout
from twinlens.model.spec import TOWERS, Tower


class Checkpoint:
    def __init__(self, name: str, folder: Path) -> None:
        # No layout is deeper than this, and a wrong folder may be huge.
        paths = (path for depth in range(4) for path in folder.glob("*/" * depth + "*"))
        files = [path.relative_to(folder).as_posix() for path in paths if path.is_file()]
        self._name, self._folder, self.layout = name, folder, find_layout(name, files)
        self._paths = {file: folder / file for file in self.layout.select(files)}

    def stamps(self) -> list[tuple[str, int, int]]:
        """Changes whenever a program writes the files, and costs no reading."""
        return [(file, path.stat().st_size, path.stat().st_ctime_ns) for file, path in self._paths.items()]

    def checksums(self) -> dict[str, str]:
        return {file: cache.checksum(path) for file, path in self._paths.items()}

    def key(self) -> str:
        """Names the content, in the cache and in the fingerprint. A damaged download is repaired first."""
        with as_setup_error(f"cannot read the model in {self._folder}"):
            hub.repair(self._folder)
            return cache.digest({file: cache.checksum(path, "sha256") for file, path in self._paths.items()})

    def build(self, entry: Path, only: Tower | None = None) -> None:
        from twinlens.model.build import build_model
        from twinlens.model.libraries import load_library

        with as_setup_error(f"cannot read the model in {self._folder}"):
            reader = load_library("open_clip") if self.layout.module == "open_clip" else self.layout.reader
            cache.remember(entry / "source", self.checksums())
            spec = replace(reader.read_spec(self._folder), name=self._name)
            build_model(reader, self._folder, spec, entry, (only,) if only else TOWERS)
