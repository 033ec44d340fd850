"""Finds a model in the cache, or downloads and builds it."""

import hashlib
from dataclasses import asdict, replace
from pathlib import Path

from twinlens.inputs.spec import ImageSpec, Resize, TextSpec
from twinlens.model import cache, hub
from twinlens.model.failure import as_setup_error
from twinlens.model.model import Model
from twinlens.model.names import find_repository
from twinlens.model.readers import Layout, find_layout
from twinlens.model.spec import ModelSpec


def load_model(name: str, cache_dir: Path, *, resize: Resize | None = None) -> Model:
    """`name` is a folder, hub id or known name. `resize` overrides the checkpoint's way of making squares."""
    root = cache_dir.expanduser().resolve() / cache.FORMAT
    local = Path(name).expanduser()
    is_local = bool(name) and local.is_dir()
    if is_local:
        source = local.resolve()
        note = root / "names" / cache.digest(str(source), _stamps(name, source))
    else:
        repository = find_repository(name)
        source = root / "checkpoints" / repository.replace("/", "--")
        note = root / "names" / cache.digest(repository)

    key = cache.recall(note)
    if not key or not cache.is_whole(root / "models" / key):
        if not is_local and not (key and source.is_dir()):  # a note is only made after a whole download
            hub.download(repository, source, lambda files: find_layout(name, files).select(files))
        key = _build(name, source, root / "models")
        cache.remember(note, key)
    folder = root / "models" / key
    return Model(_read_spec(name, folder, resize), source, folder)


def layout_of(name: str, folder: Path) -> Layout:
    return find_layout(name, _files(folder))


def _files(folder: Path) -> list[str]:
    # No layout is deeper than this, and a wrong folder may be huge.
    paths = (path for depth in range(4) for path in folder.glob("*/" * depth + "*"))
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def _stamps(name: str, folder: Path) -> list[tuple[str, int, int]]:
    """Changes whenever the content may have, and costs no reading."""
    files = _files(folder)
    stats = {file: (folder / file).stat() for file in find_layout(name, files).select(files)}
    return [(file, stat.st_size, stat.st_ctime_ns) for file, stat in stats.items()]


def _build(name: str, source: Path, models: Path) -> str:
    """Make sure that the checkpoint is built, and return the key of its content."""
    files = _files(source)
    layout = find_layout(name, files)

    def build(draft: Path) -> None:
        from twinlens.model.build import build_model

        spec = replace(layout.reader.read_spec(source), name=name)
        build_model(layout.reader, source, spec, draft)

    with as_setup_error(f"cannot read the model in {source}"):
        key = cache.digest({file: _hash(source / file) for file in layout.select(files)})
        cache.ensure(models / key, build)
    return key


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_spec(name: str, folder: Path, resize: Resize | None) -> ModelSpec:
    stored = cache.recall(folder / "spec.json")
    image = ImageSpec(**{k: tuple(v) if isinstance(v, list) else v for k, v in stored["image"].items()})  # type: ignore[arg-type]
    image, text = replace(image, resize=resize or image.resize), TextSpec(**stored["text"])
    fingerprint = cache.digest(folder.name, asdict(image), asdict(text))
    return ModelSpec(**stored | {"name": name, "image": image, "text": text, "fingerprint": fingerprint})
