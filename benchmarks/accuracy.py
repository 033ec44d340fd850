"""Top-1 of `classify`'s templates, each alone and averaged.

Beside the photos lie classes.txt, with a label on each line, and labels.tsv, with the columns `file` and `class`.
"""

import csv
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
    rows = []
    for templates in [*([each] for each in TEMPLATES), TEMPLATES]:
        labels = Labels(classes, templates, 1, THRESHOLD)
        labels.average([vectors[prompt] for prompt in labels.prompts], info)
        pairs = zip(setup.photos, photos, strict=True)
        right = [labels.classify(vector).label == truth[photo.name] for photo, vector in pairs]
        rows.append({"templates": "; ".join(templates), "top-1, %": 100 * float(np.mean(right))})
    return rows
