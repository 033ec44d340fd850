"""The folders that `twinlens export` writes."""

import json
from dataclasses import asdict
from pathlib import Path

from pydantic import TypeAdapter

from twinlens.model.graph import Graph
from twinlens.model.readers import Reader
from twinlens.model.spec import TOWER_FOLDERS, TOWERS, ModelSpec, Tower

# Users keep these folders: raise this when their meaning changes, and go on reading the earlier formats.
FORMAT = 1
MANIFEST = "twinlens.json"
_TOKENIZER = "textual/tokenizer.json"
_FILLED_IN_BY_THE_LOADER = {"name": "", "fingerprint": ""}


def write(reader: Reader, source: Path, folder: Path) -> None:
    spec = reader.read_spec(source)
    for tower in TOWERS:
        _graph(folder, tower).parent.mkdir()
        reader.read_graph(source, tower, spec).save(_graph(folder, tower))
    (folder / _TOKENIZER).write_bytes(reader.read_tokenizer(source))
    fields = {key: value for key, value in asdict(spec).items() if key not in _FILLED_IN_BY_THE_LOADER}
    (folder / MANIFEST).write_text(json.dumps({"format": FORMAT, **fields}, indent=2) + "\n")


def read_spec(folder: Path) -> ModelSpec:
    manifest = json.loads((folder / MANIFEST).read_bytes())
    if manifest["format"] != FORMAT:
        raise ValueError(f"it has format {manifest['format']} and this twinlens reads {FORMAT}: upgrade it")
    return TypeAdapter(ModelSpec).validate_python(manifest | _FILLED_IN_BY_THE_LOADER)


def read_tokenizer(folder: Path) -> bytes:
    return (folder / _TOKENIZER).read_bytes()


def read_graph(folder: Path, tower: Tower, spec: ModelSpec) -> Graph:
    return Graph.load(_graph(folder, tower), prefix="exported")


def _graph(folder: Path, tower: Tower) -> Path:
    return folder / TOWER_FOLDERS[tower] / "model.onnx"
