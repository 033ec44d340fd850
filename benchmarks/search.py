"""A query from a cold process when nothing has changed: `twinlens search` against `twinlens rank` on an .npz."""

import resource
import subprocess
import sys
import time
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.setup import Setup
from twinlens.collection import npz
from twinlens.collection.duplicates import SKETCH_SIDE, SKETCHES
from twinlens.collection.walk import Walk
from twinlens.index import Owner, Record, SqliteStore
from twinlens.model import cache
from twinlens.pipeline.settings import ModelSettings

FILES = 100_000
# One file in this many is a recompressed copy of the one before it, and both have the photo's full size.
_COPY_EVERY = 40
_RUNS = 3


def run(setup: Setup) -> list[dict[str, Any]]:
    library, rows = large_library(setup), []
    for command, source in (("rank", "pictures.npz"), ("search", "pictures")):
        arguments = command, "a dog in the snow", library / source, f"--model={setup.model}", *setup.serve
        _, seconds, processor_seconds = zip(
            *(timed(*arguments, cache=library) for _ in range(_RUNS)), strict=True
        )
        rows.append(
            {
                "command": command,
                "files": FILES,
                "seconds": min(seconds),
                "processor seconds": min(processor_seconds),
            }
        )
    return rows


def timed(*arguments: object, cache: Path) -> tuple[bytes, float, float]:
    """A command's output, its seconds, and the processor seconds of all its processes."""
    command = [sys.executable, "-m", "twinlens", *map(str, arguments), f"--cache-dir={cache}"]
    start, before = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return output, time.perf_counter() - start, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def large_library(setup: Setup) -> Path:
    """A cache with `pictures` in it, indexed with made-up vectors, which `pictures.npz` also holds. It is kept."""
    work, settings = setup.folder("library"), ModelSettings(model=setup.model)
    if not (work / "made").exists():
        _make_photos(setup.photos, work / "pictures")
        (work / "made").touch()
    if not (work / "pictures.npz").exists():
        spec = settings.load_model().spec
        _index(work, Owner(spec.name, spec.fingerprint, spec.dimensions))
    if not (work / cache.FORMAT).exists():
        (work / cache.FORMAT).symlink_to(settings.cache_dir / cache.FORMAT)
    return work


def _make_photos(sources: list[Path], folder: Path) -> None:
    """Small crops of the photos, many of which overlap as the frames of a burst do."""
    random, photos = np.random.default_rng(0), [Image.open(path).convert("RGB") for path in sources]
    small = [photo.resize((128, 96)) for photo in photos]
    for number in range(FILES):
        (place := folder / f"{number // 200:03}").mkdir(parents=True, exist_ok=True)
        if is_copy := number % _COPY_EVERY == 1:
            picture = Image.open(place / f"IMG_{number - 1:06}.jpg").copy()
        else:
            photo = (small if number % _COPY_EVERY else photos)[random.integers(len(photos))]
            left, top, right, bottom = random.uniform(0, 0.25, 4) * (photo.size * 2)
            box = (left, top, photo.width - right, photo.height - bottom)
            picture = photo.resize(photo.size, Image.Resampling.BILINEAR, box)
        picture.save(place / f"IMG_{number:06}.jpg", quality=50 if is_copy else 85)


def _index(work: Path, owner: Owner) -> None:
    entries = [entry.with_digest() for entry in Walk(print).images(work / "pictures")]
    vectors = np.random.default_rng(0).standard_normal((len(entries), owner.dimensions), np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    rows = zip(entries, vectors, strict=True)
    with (
        closing(SqliteStore(work / "photos" / f"{owner.fingerprint}.sqlite", owner)) as encoded,
        closing(SqliteStore(work / "photos" / f"{SKETCHES.fingerprint}.sqlite", SKETCHES)) as sketches,
    ):
        while chunk := list(islice(rows, 5000)):
            encoded.put(Record(entry.path, vector, {"stamp": entry.stamp}) for entry, vector in chunk)
            sketches.put(_sketch(entry.path, entry.stamp) for entry, _ in chunk)
    with (work / "pictures.npz").open("wb") as file:
        npz.write(
            file,
            npz.Origin(*owner),
            len(entries),
            map(np.ndarray.tobytes, vectors),
            lambda field: (getattr(entry, field) for entry in entries),
        )


def _sketch(path: str, stamp: str) -> Record:
    """As indexing stores it, without the trip to a decoder's process."""
    with Image.open(path) as picture:
        picture.draft("L", None)
        cells = picture.resize((SKETCH_SIDE, SKETCH_SIDE), Image.Resampling.BILINEAR)
        return Record(path, np.append(np.asarray(cells), 1), {"stamp": stamp, "header": [*picture.size, 1]})
