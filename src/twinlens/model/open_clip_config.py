"""open_clip's configuration, which Immich's folders hold too, as specs."""

from collections.abc import Mapping
from typing import Any

from twinlens.inputs.spec import ImageSpec, TextSpec

OPENAI_MEAN, OPENAI_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
# open_clip's defaults.
_PREPROCESS: dict[str, Any] = {
    "mean": OPENAI_MEAN,
    "std": OPENAI_STD,
    "interpolation": "bicubic",
    "resize_mode": "shortest",
}
_RESIZES = {"shortest": "crop", "squash": "squash"}
_FILTERS = {"bilinear": "bilinear", "bicubic": "bicubic", "random": "bicubic"}  # random only while training
_CLEANS = {"lower": "clip", "canonicalize": "canonicalize", "whitespace": "whitespace"}


def image_spec(preprocess_cfg: Mapping[str, Any], vision_cfg: Mapping[str, Any]) -> ImageSpec:
    config = _PREPROCESS | dict(preprocess_cfg)
    sides = config["size"] if isinstance(config["size"], list | tuple) else [config["size"]]
    if len(set(sides)) != 1:
        raise ValueError(f"its images are {sides}, and only squares are supported")
    return ImageSpec(
        size=sides[0],
        resize=_supported(_RESIZES, config["resize_mode"], "resize_mode"),
        filter=_supported(_FILTERS, config["interpolation"], "interpolation"),
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
        crop_rounding="even",
        patch=vision_cfg.get("patch_size"),
    )


def text_spec(text_cfg: Mapping[str, Any], pad_id: int) -> TextSpec:
    options = text_cfg.get("tokenizer_kwargs") or {}
    for key in ("tokenizer_mode", "tokenizer_type", "strip_sep_token"):
        if text_cfg.get(key) or options.get(key):
            raise ValueError(f"its {key} is not supported")
    clean = options.get("clean", "whitespace" if text_cfg.get("hf_tokenizer_name") else "lower")
    return TextSpec(_supported(_CLEANS, clean, "clean"), text_cfg.get("context_length", 77), pad_id)


def _supported(known: Mapping[str, Any], value: str, key: str) -> Any:
    if value not in known:
        raise ValueError(f"its {key} is {value}, not {' or '.join(known)}")
    return known[value]
