"""The names that clip-as-service and Immich give to models, and the repositories that hold them."""

import difflib
import re

from twinlens.wire.errors import Code, ServiceError

_OWNER = "immich-app/"
_LAION_400M = ("laion400m_e31", "laion400m_e32")
# open_clip's architectures, each with the tags that the owner has published as ONNX graphs.
_TAGS = {
    "RN50": ("openai", "cc12m", "yfcc15m"),
    "RN101": ("openai", "yfcc15m"),
    "RN50x4": ("openai",),
    "RN50x16": ("openai",),
    "RN50x64": ("openai",),
    "ViT-B-32": ("openai", *_LAION_400M, "laion2b_e16", "laion2b-s34b-b79k"),
    "ViT-B-16": ("openai", *_LAION_400M),
    "ViT-B-16-plus-240": _LAION_400M,
    "ViT-L-14": ("openai", *_LAION_400M, "laion2b-s32b-b82k"),
    "ViT-L-14-336": ("openai",),
    "ViT-L-14-quickgelu": ("dfn2b",),
    "ViT-H-14": ("laion2b-s32b-b79k",),
    "ViT-H-14-quickgelu": ("dfn5b",),
    "ViT-H-14-378-quickgelu": ("dfn5b",),
    "ViT-g-14": ("laion2b-s12b-b42k",),
    "XLM-Roberta-Base-ViT-B-32": ("laion5b_s13b_b90k",),
    "XLM-Roberta-Large-ViT-H-14": ("frozen_laion5b_s13b_b90k",),
    "nllb-clip-base-siglip": ("v1", "mrl"),
    "nllb-clip-large-siglip": ("v1", "mrl"),
}
# Those whose one tag is webli, each with the endings of its name.
_SIGLIP = {
    "ViT-B-16-SigLIP": ("", "-256", "-384", "-512", "-i18n-256"),
    "ViT-L-16-SigLIP": ("-256", "-384"),
    "ViT-SO400M-14-SigLIP": ("-384",),
    "ViT-B-16-SigLIP2": ("",),
    "ViT-B-32-SigLIP2": ("-256",),
    "ViT-L-16-SigLIP2": ("-256", "-384", "-512"),
    "ViT-SO400M-14-SigLIP2": ("", "-378"),
    "ViT-SO400M-16-SigLIP2": ("-256", "-384", "-512"),
    "ViT-gopt-16-SigLIP2": ("-256", "-384"),
}
NAMES = (
    *(f"{architecture}__{tag}" for architecture, tags in _TAGS.items() for tag in tags),
    *(f"{stem}{ending}__webli" for stem, endings in _SIGLIP.items() for ending in endings),
    "LABSE-Vit-L-14",
    *(f"XLM-Roberta-Large-Vit-{size}" for size in ("B-32", "B-16Plus", "L-14")),
)
# clip-as-service's names for Chinese-CLIP, and the checkpoints that transformers reads.
_CHINESE = {
    "cn-clip/vit-b-16": "OFA-Sys/chinese-clip-vit-base-patch16",
    "cn-clip/vit-l-14": "OFA-Sys/chinese-clip-vit-large-patch14",
    "cn-clip/vit-l-14-336": "OFA-Sys/chinese-clip-vit-large-patch14-336px",
    "cn-clip/vit-h-14": "OFA-Sys/chinese-clip-vit-huge-patch14",
}
# OpenAI's way to write an architecture only looks like a hub id.
_HUB_ID = re.compile(r"(?!ViT-\w/\d)[\w.-]+/[\w.-]+(@\w[\w./-]*)?", re.IGNORECASE)


def _key(name: str) -> str:
    """What all spellings of one model share."""
    key = name.strip().lower().removeprefix(_OWNER).removeprefix("m-clip/")
    key = re.sub(r"@(\d+)px", r"-\1", key).replace("__", "::")
    # OpenAI's weights are the default, and always use QuickGELU.
    return re.sub(r"(-quickgelu)?::openai$", "", re.sub("[/_]", "-", key))


_BY_KEY = {_key(name): name for name in NAMES}


def canonical_name(name: str) -> str:
    """The hub id for any spelling of a known model. Any other name comes back as it is."""
    known = _BY_KEY.get(_key(name))
    return _OWNER + known if known else name


def find_repository(name: str, *, to_export: bool = False) -> str:
    """The hub id that `name` is or stands for."""
    if name.lower().startswith("cn-clip/"):
        chinese = _CHINESE.get(name.lower())
        if chinese and to_export:
            return chinese
        fix = f"run `twinlens export {chinese} ./chinese-clip`, and serve that folder"
        others = "only its ViT-B-16, ViT-L-14, ViT-L-14-336 and ViT-H-14 have checkpoints for transformers"
        raise ServiceError(Code.SETUP, f"{name} is Chinese-CLIP: {fix if chinese else others}")
    repository = canonical_name(name)
    if _HUB_ID.fullmatch(repository):
        return repository
    near = [_BY_KEY[key] for key in difflib.get_close_matches(_key(name), _BY_KEY)]
    fix = f"did you mean {' or '.join(near)}?" if near else "check the name"
    if "::" in name:
        fix += " For open_clip's other tags, use `twinlens export`"
    raise ServiceError(Code.SETUP, f"{name!r} is neither a folder nor a model that twinlens knows: {fix}")
