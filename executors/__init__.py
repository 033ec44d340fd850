"""The Flow's stages, as Jina executors. Their arguments are twinlens's settings."""

import twinlens.executors.quiet_jina  # noqa: F401
from twinlens.executors.base import StageExecutor
from twinlens.executors.index import Index

__all__ = ["Encode", "Index", "Preprocess", "Rank", "Split", "StageExecutor"]


class Split(StageExecutor):
    """Turns a request of any shape into a flat list of distinct images and texts."""

    role = "split"


class Preprocess(StageExecutor):
    """Turns images into pixels and texts into token ids. Takes `model`, and limits such as `max_pixels`."""

    role = "preprocess"


class Encode(StageExecutor):
    """Turns those into vectors. Takes `model`, `precision`, and a `backend` for each replica."""

    role = "encode"


class Rank(StageExecutor):
    """Puts the request back in its shape with its vectors, and on /rank scores and sorts the matches."""

    role = "rank"
