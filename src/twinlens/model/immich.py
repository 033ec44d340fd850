"""One tower of a model that Immich names, prepared as Immich's own service prepares it."""

import logging
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from twinlens.model import cache
from twinlens.model.checkpoint import Checkpoint
from twinlens.model.loader import download_folder, load_model
from twinlens.model.model import Model
from twinlens.model.names import NAMES, canonical_name
from twinlens.model.spec import Tower
from twinlens.wire.errors import Code, ServiceError

log = logging.getLogger(__name__)


def read_name(asked: str) -> str:
    """The name in the table that Immich's service would take `asked` for."""
    name = asked.rpartition("/")[2].replace(":", "_")
    if name not in NAMES:
        raise ServiceError(Code.NOT_FOUND, f"{asked[:100]!r} is not one of Immich's CLIP models")
    return name


def find_source(name: str, immich_cache: Path, revision: str, cache_dir: Path, max_downloads: int) -> str:
    """Its folder in Immich's cache if that is whole, or else its repository."""
    pinned = "" if revision == "main" else revision
    folder = immich_cache.absolute() / "clip" / name / pinned
    with suppress(ServiceError, OSError):
        Checkpoint(name, folder)
        return str(folder)
    repository = f"{canonical_name(name)}@{pinned}".removesuffix("@")
    own = download_folder(repository, cache_dir)
    if not own.exists():
        if sum(each.is_dir() for each in own.parent.glob("immich-app--*")) >= max_downloads:
            cause = f"{own.parent} holds {max_downloads} of Immich's models already (max_downloads)"
            raise ServiceError(Code.SETUP, f"{cause}: delete one, or raise that setting")
        log.info("%s is missing, unreadable or incomplete, so %s will be downloaded", folder, name)
    return repository


def load_tower(name: str, source: str, tower: Tower, cache_dir: Path) -> Model:
    model = load_model(source, cache_dir, only=tower)
    image, text = replace(model.spec.image, resize="immich"), model.spec.text
    text = replace(text, clean="immich-canonicalize" if text.clean == "canonicalize" else "immich")
    fingerprint = cache.digest(model.folder.stem, asdict(image), asdict(text))
    return replace(
        model, spec=replace(model.spec, name=name, image=image, text=text, fingerprint=fingerprint)
    )
