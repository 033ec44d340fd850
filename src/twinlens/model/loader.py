"""Finds a model in the cache, or downloads and builds it."""

import json
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from twinlens.inputs.spec import ImageSpec, Resize, TextSpec
from twinlens.model import cache, hub
from twinlens.model.checkpoint import Checkpoint
from twinlens.model.feed import TOKEN_LINK, TOKEN_TABLE
from twinlens.model.model import Model
from twinlens.model.names import NAMES, canonical_name, find_repository
from twinlens.model.readers import find_layout
from twinlens.model.spec import ModelSpec, Tower


def load_model(
    name: str, cache_dir: Path, *, resize: Resize | None = None, only: Tower | None = None
) -> Model:
    """`name` is a folder, ORG/NAME[@REV] or a known name. `resize` overrides the checkpoint's own.

    With `only`, the other tower is not built.
    """
    root, suffix = cache_dir.expanduser().resolve() / cache.FORMAT, f".{only}" if only else ""
    local = Path(name).expanduser()
    is_local = bool(name) and local.is_dir()
    if is_local:
        source = local.resolve()
        checkpoint = Checkpoint(name, source)
        record = root / "names" / cache.digest(str(source), checkpoint.stamps())
        # In Immich's cache, a revision's folder lies inside the model's.
        is_immichs = checkpoint.layout.module == "immich" and any(part in NAMES for part in source.parts[-2:])
    else:
        repository = find_repository(name)
        source = download_folder(repository, cache_dir)
        is_immichs = repository.partition("@")[0] in map(canonical_name, NAMES)
        record = root / "names" / cache.digest(repository)

    key = cache.recall(record)
    if not key or cache.find_damage(root / "models" / f"{key}{suffix}", _is_small):
        # A record follows a whole download.
        if not is_local and not (record.exists() and hub.is_download(source)):
            hub.download(repository, source, partial(_select, name))
        checkpoint = Checkpoint(name, source)
        key = checkpoint.key()
        cache.ensure(root / "models" / f"{key}{suffix}", partial(checkpoint.build, only=only), _is_small)
        cache.remember(record, key)
    folder = root / "models" / f"{key}{suffix}"
    # Immich crops for every model, and its names promise vectors that fit its libraries.
    spec = _read_spec(name, folder, resize or ("crop" if is_immichs else None))
    return Model(spec, source, folder, only=only)


def download_folder(repository: str, cache_dir: Path) -> Path:
    return cache_dir.expanduser().resolve() / cache.FORMAT / hub.CHECKPOINTS / repository.replace("/", "--")


def _select(name: str, files: list[str], fetch: Callable[[str], Path]) -> list[str]:
    layout = find_layout(name, files)
    if layout.module == "huggingface":
        from twinlens.model.readers.huggingface import check_config

        check_config(fetch("config.json"))
    return layout.select(files)


def _is_small(file: str) -> bool:
    """The others take too long to read at every start. They are checked when they are used."""
    return file not in (TOKEN_TABLE, TOKEN_LINK) and not file.endswith(cache.WEIGHTS)


def _read_spec(name: str, folder: Path, resize: Resize | None) -> ModelSpec:
    stored = json.loads((folder / "spec.json").read_bytes())
    image = ImageSpec(**{k: tuple(v) if isinstance(v, list) else v for k, v in stored["image"].items()})  # type: ignore[arg-type]
    image, text = replace(image, resize=resize or image.resize), TextSpec(**stored["text"])
    fingerprint = cache.digest(folder.stem, asdict(image), asdict(text))
    # For a checkpoint of transformers', stored specs and fingerprints give its model_type as the clean-up.
    if text.clean == "clip" and text.trimmable:  # open_clip's never are
        text = replace(text, clean="none")  # its tokenizer.json does it all
    elif text.clean == "siglip" and text.pad_id == 0:  # SigLIP2: SigLIP pads with its end token, 1
        text = replace(text, clean="lower")
    return ModelSpec(**stored | {"name": name, "image": image, "text": text, "fingerprint": fingerprint})
