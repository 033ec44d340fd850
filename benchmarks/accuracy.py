"""Top-1 of `classify`'s templates, each alone and averaged.

Beside the photos lie classes.txt, with a label on each line, and labels.tsv, with the columns `file` and `class`.
"""

import csv
import random
from typing import Any

import numpy as np

from benchmarks.setup import Setup
from twinlens import Client
from twinlens.client.labels import TEMPLATES, THRESHOLD, Labels


def run(setup: Setup) -> list[dict[str, Any]]:
    folder = setup.photos[0].parent
    classes = (folder / "classes.txt").read_text().splitlines()
    with (folder / "labels.tsv").open() as file:
        truth = {row["file"]: row["class"] for row in csv.DictReader(file, delimiter="\t")}
    prompts = Labels(classes, TEMPLATES, 1, THRESHOLD).prompts
    with setup.server() as server, Client(server.grpc) as client:
        info, photos = client.info(), client.encode(setup.photos)
        vectors = dict(zip(prompts, client.encode(prompts), strict=True))
    rows, chance = [], random.Random(0)
    for templates in [*([each] for each in TEMPLATES), TEMPLATES]:
        labels = Labels(classes, templates, None, THRESHOLD)
        labels.average([vectors[prompt] for prompt in labels.prompts], info)
        counts = []
        for photo, vector in zip(setup.photos, photos, strict=True):
            label, matches = labels.classify(vector)
            fits = {each.candidate: each.sigmoid is None or each.sigmoid >= THRESHOLD for each in matches}
            true_fits = fits.pop(truth[photo.name])
            none_fits = np.mean([not any(chance.sample(list(fits.values()), 10)) for _ in range(20)])
            counts.append([label == truth[photo.name], true_fits, none_fits])
        names = ["top-1, %", "the true label fits, %", "none of ten wrong labels fits, %"]
        rows.append(
            {"templates": "; ".join(templates), **dict(zip(names, 100 * np.mean(counts, 0), strict=True))}
        )
    return rows
