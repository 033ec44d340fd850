"""The stages, as plain objects. `load`, a replica and Jina's own runtime all run these."""

from twinlens.model import Model
from twinlens.pipeline.flow_file import Role
from twinlens.pipeline.settings import Limits, ModelSettings
from twinlens.pipeline.stages.base import Stage
from twinlens.pipeline.stages.encode import Encode
from twinlens.pipeline.stages.preprocess import Preprocess
from twinlens.pipeline.stages.rank import Rank
from twinlens.pipeline.stages.split import Split

__all__ = ["Encode", "Preprocess", "Rank", "Split", "Stage", "build_stage"]


def build_stage(role: Role, settings: ModelSettings, limits: Limits, model: Model | None = None) -> Stage:
    """`settings` are one replica's. A stage that needs the model loads it unless it is given."""
    match role:
        case "split":
            return Split(limits.max_text_chars)
        case "preprocess":
            return Preprocess(model or settings.load_model(), settings, limits)
        case "encode":
            return Encode(model or settings.load_model(), settings, limits.stall_timeout)
        case "rank":
            return Rank()
        case "index":
            # Imported here, so that other Flows do not carry faiss.
            from twinlens.pipeline.stages.index import Index

            place = settings.index.get_secret_value().strip() if settings.index else ""
            return Index((model or settings.load_model()).spec, place, limits)
