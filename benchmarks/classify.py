"""`twinlens classify` beside `embed`, from start to exit, once the server has the labels' vectors."""

from itertools import islice
from typing import Any

from benchmarks.datasets import beside_a_folder
from benchmarks.setup import Setup
from twinlens.probes import workload


def run(setup: Setup) -> list[dict[str, Any]]:
    labels, templates = setup.work / "labels.txt", setup.work / "templates.txt"
    labels.write_text("\n".join(islice(workload.prompts(), 1000)))
    # A photo's cost does not depend on the number of templates.
    templates.write_text("{}")
    command = ["classify", "photos", f"--labels={labels.resolve()}", f"--templates={templates.resolve()}"]
    return beside_a_folder(setup, {"classify, 1,000 labels": command})
