"""Turns a checkpoint into a folder that serves without torch, and proves that it gives the same vectors."""

import fnmatch
import logging
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from twinlens import probes
from twinlens.backends import parse_backend, socs
from twinlens.backends.rknn.export import export_rknn
from twinlens.inference.encoder import Choice, Encoder
from twinlens.inputs.images import ImagePreprocessor
from twinlens.inputs.texts import TextPreprocessor
from twinlens.model import Model, hub, load_model
from twinlens.model.checkpoint import Checkpoint
from twinlens.model.failure import as_setup_error
from twinlens.model.libraries import Library, library_of, load_library
from twinlens.model.names import find_repository
from twinlens.model.readers import exported, find_layout, huggingface
from twinlens.model.spec import TOWERS, Tower
from twinlens.system.cpus import usable_cpus

log = logging.getLogger(__name__)

LEAST_COSINE = 0.9999
_TEXTS = (*probes.TEXTS, "Caf\u00e9  snake_case, it's 3.5% OFF!! \U0001f415", "far too long " * 60)


@dataclass(frozen=True)
class Report:
    # Each tower's least cosine to the library's own vectors. Empty where the source was graphs already.
    cosines: dict[Tower, float]
    # Each RKNN file's least cosine on the simulator, by its path in the folder.
    compiled: dict[Path, float] = field(default_factory=dict)


def export(
    source: str,
    out: Path,
    *,
    weights: Path | None = None,
    rknn_socs: Sequence[str] = (),
    rknn_python: Path = Path(sys.executable),
) -> Report:
    """`source` is a folder, a hub id or open_clip's ARCHITECTURE::TAG. `out` appears whole or not at all."""
    out = out.expanduser().resolve()
    chips = [socs.known(soc) for soc in rknn_socs]
    with as_setup_error(f"cannot export {source}"):
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise ValueError(f"{out} already exists: remove it, or name a new folder")
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as temporary:
            scratch = Path(temporary)
            checkpoint = _fetch(source, weights, _new(scratch / "source"))
            library, draft = library_of(checkpoint), _new(scratch / "draft")
            log.info("Exporting %s", source)
            if library:
                exported.write(*library.for_export(checkpoint, _new(scratch / "saved")), draft)
            else:
                exported.write(Checkpoint(source, checkpoint).layout.reader, checkpoint, draft)

            model = load_model(str(draft), scratch / "cache")
            report = Report(_verify(model, library, checkpoint) if library else {})
            for soc in chips:
                files = export_rknn(model, soc, draft, python=rknn_python)
                report.compiled.update({path.relative_to(draft): cosine for path, cosine in files.items()})
            # This fails if anything has been put there meanwhile.
            draft.rename(out)
    return report


def _new(folder: Path) -> Path:
    folder.mkdir()
    return folder


def _fetch(source: str, weights: Path | None, folder: Path) -> Path:
    local = Path(source).expanduser()
    if local.is_file():
        raise ValueError("it is one file: name its open_clip architecture, and give the file as --weights")
    if local.is_dir() and not weights:
        return local.resolve()
    if weights or "::" in source:
        open_clip: Any = load_library("open_clip")
        open_clip.assemble(source, weights, folder)
    else:
        hub.download(find_repository(source, to_export=True), folder, partial(_checkpoint_files, source))
    return folder


def _checkpoint_files(name: str, files: list[str], fetch: Callable[[str], Path]) -> list[str]:
    """What transformers reads, where a repository has its weights, and otherwise what the server would."""
    weights = fnmatch.filter(files, "model*.safetensors") or fnmatch.filter(files, "pytorch_model*.bin")
    if not (weights and "config.json" in files):
        return find_layout(name, files).select(files)
    huggingface.check_config(fetch("config.json"), to_export=True)
    return weights + [
        file for file in files if "/" not in file and file.endswith((".json", ".txt", ".model"))
    ]


def _verify(model: Model, library: Library, checkpoint: Path) -> dict[Tower, float]:
    """From pictures and strings to vectors, so that the preprocessing is compared too."""
    images = [Image.open(photo).convert("RGB") for photo in probes.PHOTOS]
    images += [images[0].resize((301, 174)), images[1].resize((130, 333))]
    expected = library.own_vectors(checkpoint, images, _TEXTS)

    pictures, words = (
        ImagePreprocessor(model.spec.image),
        TextPreprocessor(model.spec.text, model.tokenizer_path),
    )
    inputs: dict[Tower, NDArray[Any]] = {
        "image": np.stack([pictures.from_array(np.asarray(image)) for image in images]),
        "text": np.stack([words.tokenize(text).ids for text in _TEXTS]),
    }
    exact = Choice(parse_backend("onnxruntime:cpu"), dict.fromkeys(TOWERS, "fp32"))
    cosines = {}
    with closing(Encoder.open(model, exact, threads=usable_cpus(), trial=True)) as encoder:
        for tower in TOWERS:
            products = np.vecdot(encoder.encode(tower, inputs[tower], alone=True), expected[tower])
            cosines[tower] = float(np.min(products / np.linalg.norm(expected[tower], axis=1)))
            if not cosines[tower] >= LEAST_COSINE:
                raise ValueError(
                    f"its {tower} vectors would differ from the library's (cosine {cosines[tower]:.4f}), "
                    "so twinlens lacks something that its preprocessing or tower does"
                )
    return cosines
