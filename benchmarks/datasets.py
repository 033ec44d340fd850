"""`twinlens embed` on the same photos as a folder and in each format of data set, from start to exit."""

import io
import json
import resource
import statistics
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.host import processor_seconds
from benchmarks.setup import Setup, seconds_taken
from twinlens import Client
from twinlens.probes import workload
from twinlens.runtime.local import LocalServer

TABLES = ("photos.parquet", "photos.tar", "photos.jsonl", "photos.csv")
ROUNDS = 2


def run(setup: Setup) -> list[dict[str, Any]]:
    commands = {f"{name} to Parquet": ["embed", name, "-o", "out.parquet"] for name in TABLES}
    return beside_a_folder(setup, commands)


def beside_a_folder(setup: Setup, commands: dict[str, list[str]]) -> list[dict[str, Any]]:
    """Commands take turns with `embed` on a folder. A first run, on one photo, fills the text cache."""
    commands = {"folder to .npz": ["embed", "photos", "-o", "out.npz"], **commands}
    with setup.server() as server, tempfile.TemporaryDirectory(dir=setup.work) as scratch:
        photos, folder = workload.photos(setup.photos), Path(scratch)
        with Client(server.grpc) as client:
            client.encode(next(photos))
            count = round(32 / seconds_taken(client.encode, list(islice(photos, 32))) * setup.seconds)
        for part, size in (("first", 1), ("timed", count)):
            write_inputs(folder / part, islice(photos, size))
        starts = [_costs(each, folder / "first", server)[1] for each in commands.values()]
        rounds = [
            [_costs(each, folder / "timed", server) for each in commands.values()] for _ in range(ROUNDS)
        ]
    costs = [list(map(statistics.mean, zip(*each, strict=True))) for each in zip(*rounds, strict=True)]
    return [
        {
            "command": name,
            "photos": count,
            "a second": count / seconds,
            "% of the folder's": 100 * costs[0][0] / seconds,
            "processor time to start, s": start,
            "the rest, ms a photo": 1000 * (own - start) / count,
            "server's": 1000 * served / count,
        }
        for name, start, (seconds, own, served) in zip(commands, starts, costs, strict=True)
    ]


def write_inputs(folder: Path, photos: Iterable[bytes]) -> None:
    (folder / "photos").mkdir(parents=True)
    names, images = [], list(photos)
    with tarfile.open(folder / "photos.tar", "w") as archive:
        for number, image in enumerate(images):
            names.append(f"photos/{number:06}.jpg")
            (folder / names[-1]).write_bytes(image)
            (header := tarfile.TarInfo(names[-1])).size = len(image)
            archive.addfile(header, io.BytesIO(image))
    pq.write_table(pa.table({"id": names, "image": images}), folder / "photos.parquet")
    (folder / "photos.csv").write_text("\n".join(["image", *names]))
    (folder / "photos.jsonl").write_text("\n".join(json.dumps({"image": name}) for name in names))


def _costs(arguments: list[str], folder: Path, server: LocalServer) -> tuple[float, float, float]:
    """Seconds on the clock, and of the command's and the server's processor time."""

    def spent() -> tuple[float, float]:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), sum(
            processor_seconds(server.pids).values()
        )

    for output in folder.glob("out.*"):
        output.unlink()
    command = [sys.executable, "-m", "twinlens", *arguments, f"--server={server.grpc}"]
    own, served = spent()
    seconds = seconds_taken(lambda: subprocess.run(command, cwd=folder, check=True, capture_output=True))
    return seconds, spent()[0] - own, spent()[1] - served
