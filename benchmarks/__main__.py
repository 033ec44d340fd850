import argparse
import importlib
import json
import os
from pathlib import Path
from typing import Any

from benchmarks.setup import Setup
from twinlens import probes
from twinlens.pipeline.settings import ModelSettings

SUITES = (
    "headline",
    "agreement",
    "matrix",
    "peers",
    "soak",
    "mixed",
    "host",
    "gpu",
    "immich",
    "index",
    "search",
    "duplicates",
    "datasets",
    "dataset_memory",
    "classify",
    "accuracy",
)


def main() -> None:
    defaults = ModelSettings()
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Run on an otherwise idle machine."
    )
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument(
        "--model", default=defaults.model, help="Or random-clip-b32, random-clip-b16, random-tiny."
    )
    parser.add_argument(
        "--photos", type=Path, help="A folder of JPEGs. By default, the few that ship with twinlens."
    )
    parser.add_argument("--seconds", type=float, default=8, help="About how long to time each figure.")
    parser.add_argument("--work", type=Path, default=defaults.cache_dir.with_name("twinlens-benchmarks"))
    parser.add_argument(
        "--serve", action="append", default=[], help="An argument for the server: --serve=--threads=4"
    )
    parser.add_argument("--json", type=Path, help="Also write the figures to this file.")
    parsed = parser.parse_args()

    parsed.work.mkdir(parents=True, exist_ok=True)
    # The servers that are started load executors from this package.
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, (str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")))
    )
    model = parsed.model
    if model.startswith("random-"):
        from benchmarks.checkpoints import random_checkpoint

        model = str(random_checkpoint(model, parsed.work))
    photos = sorted(parsed.photos.glob("*.jpg") if parsed.photos else probes.PHOTOS)
    setup = Setup(model, photos, parsed.seconds, parsed.work, parsed.serve)

    results = {}
    for suite in parsed.suites:
        results[suite] = rows = importlib.import_module(f"benchmarks.{suite}").run(setup)
        print(f"\n## {suite}: {parsed.model}\n\n{table(rows)}", flush=True)
        if parsed.json:
            parsed.json.write_text(json.dumps(results, indent=1))


def table(rows: list[dict[str, Any]]) -> str:
    lines = [
        list(rows[0]),
        ["---"] * len(rows[0]),
        *([cell(value) for value in row.values()] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)


if __name__ == "__main__":
    main()
