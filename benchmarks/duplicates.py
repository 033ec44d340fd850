"""The precision and recall of `twinlens duplicates`, and its time on a large indexed folder."""

import json
from collections import Counter
from itertools import chain, combinations
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.copies import Made, copies, other_shots, plain_pictures
from benchmarks.search import FILES, large_library, timed
from benchmarks.setup import Setup

_PLAIN_OF_EACH_KIND = 20


def run(setup: Setup) -> list[dict[str, Any]]:
    rows = accuracy(setup)
    library = large_library(setup)
    output, seconds, processor_seconds = timed("duplicates", library / "pictures", "--json", cache=library)
    figures = {
        f"seconds for {FILES:,} indexed photos": seconds,
        "processor seconds": processor_seconds,
        "groups among them": len(json.loads(output)["groups"]),
    }
    return rows + [{"figure": name, "value": value} for name, value in figures.items()]


def accuracy(setup: Setup) -> list[dict[str, Any]]:
    """Over all pairs of files. The thresholds were tuned on the other half of the photos."""
    work = setup.folder(f"copies-of-{len(setup.photos)}")
    if not (work / "made").exists():
        _make(setup.photos[1::2], work / "pictures")
        (work / "made").touch()
    groups = json.loads(timed("duplicates", work / "pictures", "--json", cache=work)[0])["groups"]
    found = {frozenset(pair) for group in groups for pair in combinations(map(Path, group), 2)}
    folders = [list(folder.iterdir()) for folder in work.resolve().glob("pictures/*/copies")]
    true = {frozenset(pair) for files in folders for pair in combinations(files, 2)}
    grouped = set(chain.from_iterable(found))
    missed = Counter(file.name for file in chain.from_iterable(folders) if file not in grouped)
    wrong = Counter(file.name for file in grouped if file.parent.name != "copies")
    figures = {
        "files": len(list(work.glob("pictures/**/*.*"))),
        "pairs of copies": len(true),
        "precision": f"{len(found & true) / len(found):.4f}",
        "recall": f"{len(found & true) / len(true):.4f}",
        "copies in no group": dict(missed),
        "other pictures in a group": dict(wrong),
    }
    return [{"figure": name, "value": value} for name, value in figures.items()]


def _make(photos: list[Path], folder: Path) -> None:
    def save(place: Path, made: list[Made]) -> None:
        place.mkdir(parents=True, exist_ok=True)
        for name, picture, options in made:
            picture.save(place / name, **options)

    random = np.random.default_rng(2)
    for path in photos:
        photo = Image.open(path).convert("RGB")
        save(folder / path.stem, list(other_shots(photo, random)))
        # Three of the twelve kinds. With all, the many pairs of copies would hide the wrong ones.
        made = list(copies(photo))
        save(
            folder / path.stem / "copies", [made[kind] for kind in random.choice(len(made), 3, replace=False)]
        )
        (folder / path.stem / "copies/original.jpg").write_bytes(path.read_bytes())
    for number in range(_PLAIN_OF_EACH_KIND):
        save(folder / f"plain-{number}", list(plain_pictures(random)))
