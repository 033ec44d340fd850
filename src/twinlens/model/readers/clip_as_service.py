"""clip-as-service's custom folders: two ONNX towers, which get OpenAI's preprocessing."""

from pathlib import Path

import numpy as np
import onnxruntime

from twinlens.model import adapt, open_clip_config
from twinlens.model.failure import as_setup_error
from twinlens.model.graph import Graph
from twinlens.model.spec import TOWER_FOLDERS, ModelSpec, Tower

# clip-as-service has CLIP's vocabulary built in, so its folders lack it.
VOCABULARY = "openai/clip-vit-base-patch32"


def read_spec(folder: Path) -> ModelSpec:
    size = _last_size(_graph(folder, "image"), usual=224)
    length = _last_size(_graph(folder, "text"), usual=77)
    return ModelSpec(
        name="",
        dimensions=_dimensions(_graph(folder, "image"), size),
        image=open_clip_config.image_spec({"size": size}, {}),
        text=open_clip_config.text_spec({"context_length": length}, pad_id=0),
        logit_scale=None,
        logit_bias=None,
        fingerprint="",
    )


def read_tokenizer(folder: Path) -> bytes:
    from huggingface_hub import hf_hub_download

    path = folder / "tokenizer.json"
    if not path.is_file():
        with as_setup_error(f"cannot download the tokenizer of {VOCABULARY}", f"put a copy at {path}"):
            path = Path(hf_hub_download(VOCABULARY, path.name))
    return path.read_bytes()


def read_graph(folder: Path, tower: Tower, spec: ModelSpec) -> Graph:
    return adapt.adapt(_graph(folder, tower), tower, spec)


def _graph(folder: Path, tower: Tower) -> Path:
    return folder / f"{TOWER_FOLDERS[tower]}.onnx"


def _last_size(graph: Path, usual: int) -> int:
    size = next(iter(adapt.input_shapes(graph).values()))[-1]
    return size if isinstance(size, int) else usual


def _dimensions(graph: Path, size: int) -> int:
    """Exporters often leave the output's shape unstated, so run the image tower to see it."""
    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    pixels = session.get_inputs()[0]
    batch = pixels.shape[0] if isinstance(pixels.shape[0], int) else 1
    blank = np.zeros((batch, 3, size, size), np.float16 if "float16" in pixels.type else np.float32)
    return min(session.run(None, {pixels.name: blank}), key=np.ndim).shape[-1]
