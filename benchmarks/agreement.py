"""Cosine to transformers in fp32, and zero-shot top-1 where the photos come with labels.

Labels are two files beside the photos: classes.txt, one name a line, and labels.tsv, with a header and
the columns `file` and `class_index`.
"""

import csv
from itertools import islice
from typing import Any

import numpy as np

from benchmarks.reference import Reference
from benchmarks.setup import Setup
from twinlens import Client
from twinlens.probes import workload


def run(setup: Setup) -> list[dict[str, Any]]:
    folder = setup.photos[0].parent
    labelled = (folder / "labels.tsv").exists()
    if labelled:
        texts = [f"a photo of a {name}" for name in (folder / "classes.txt").read_text().splitlines()]
    else:
        texts = list(islice(workload.prompts(), 200))
    inputs: dict[str, Any] = {"image": setup.photos, "text": texts}

    with setup.server() as server, Client(server.grpc) as client:
        ours = {kind: client.encode(items) for kind, items in inputs.items()}
    reference = Reference(setup.model)
    exact = {kind: reference.vectors(kind, items) for kind, items in inputs.items()}

    figures = {}
    for kind, items in inputs.items():
        cosines = (ours[kind] * exact[kind]).sum(axis=1)
        figures[f"mean cosine, {len(items)} {kind}s"] = cosines.mean()
        figures[f"least cosine, {len(items)} {kind}s"] = cosines.min()
    if labelled:
        with (folder / "labels.tsv").open() as lines:
            classes = {row["file"]: int(row["class_index"]) for row in csv.DictReader(lines, delimiter="\t")}
        truth = [classes[photo.name] for photo in setup.photos]
        for name, vectors in (("twinlens", ours), ("transformers", exact)):
            figures[f"top-1 %, {name}"] = 100 * np.mean(
                (vectors["image"] @ vectors["text"].T).argmax(1) == truth
            )
    return [{"figure": figure, "value": f"{value:.5g}"} for figure, value in figures.items()]
