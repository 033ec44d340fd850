"""Compiles a model for a Rockchip SoC."""

import logging
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from twinlens.backends import socs
from twinlens.backends.rknn import binary_name
from twinlens.backends.rknn.inputs import CUSTOM_STRING, Metadata, input_makers
from twinlens.backends.rknn.lowering import write_lowered
from twinlens.model import Model
from twinlens.model.spec import TOWERS, Tower
from twinlens.wire.errors import Code, ServiceError

log = logging.getLogger(__name__)

TOOLKIT_SCRIPT = Path(__file__).with_name("toolkit.py")
LEAST_SIMULATED_COSINE = 0.999


def export_rknn(
    model: Model, soc: str, out_folder: Path, *, python: Path, towers: Sequence[Tower] = TOWERS
) -> dict[Path, float]:
    """Write `visual|textual/rknpu/<soc>/model.rknn` under `out_folder`, with the toolkit that `python` has.

    Return each file with the least cosine between Rockchip's simulator and the model's reference vectors.
    A file appears only once it is whole and has passed that comparison.
    """
    soc, written = socs.known(soc), {}
    for tower in towers:
        log.info("Compiling the %s tower for %s", tower, soc)
        binary = out_folder.absolute() / binary_name(tower, soc)
        try:
            binary.parent.mkdir(parents=True, exist_ok=True)
            # The toolkit also drops files of its own in the working folder.
            with tempfile.TemporaryDirectory(dir=binary.parent) as scratch:
                written[binary] = _compile(model, tower, soc, python, Path(scratch))
                (Path(scratch) / binary.name).replace(binary)
        except OSError as error:
            raise ServiceError(Code.SETUP, f"cannot export {binary}: {error}") from error
    return written


def _compile(model: Model, tower: Tower, soc: str, python: Path, scratch: Path) -> float:
    path, reference = scratch / "model.onnx", model.reference(tower)
    tensors = write_lowered(model, tower, path)
    makers = input_makers(model, tower, tensors, Metadata(normalises=True), path)
    np.savez(scratch / "inputs.npz", *(make(reference.inputs) for make in makers))

    # -I keeps this package's modules, and the caller's PYTHONPATH, out of the toolkit's imports.
    command = [str(python.absolute()), "-I", str(TOOLKIT_SCRIPT), soc, CUSTOM_STRING]
    done = subprocess.run(command, cwd=scratch, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    log.debug("%s", done.stdout.decode(errors="replace"))
    if done.returncode:
        error = scratch / "error.txt"
        said = error.read_bytes() if error.exists() else done.stdout
        lines = said.decode(errors="replace").strip().splitlines()
        cause = lines[-1] if lines and done.returncode > 0 else f"it ended with status {done.returncode}"
        raise ServiceError(
            Code.SETUP,
            f"rknn-toolkit2 in {python} did not compile the {tower} tower: {cause}; see docs/edge.md",
        )

    vectors = np.load(scratch / "vectors.npy")
    cosine = float(np.min(np.vecdot(vectors, reference.vectors) / np.linalg.norm(vectors, axis=1)))
    if not cosine >= LEAST_SIMULATED_COSINE:
        raise ServiceError(
            Code.SETUP,
            f"The {tower} tower compiled for {soc} gives other vectors than the model (cosine {cosine:.4f}): "
            "use another model or back end",
        )
    return cosine
