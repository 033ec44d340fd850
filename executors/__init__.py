"""The Flow's four stages, as Jina executors."""

import twinlens.runtime.quiet_jina  # noqa: F401  (imports Jina without its side effects)
from twinlens.executors.base import Stage
from twinlens.executors.encode import Encode
from twinlens.executors.preprocess import Preprocess
from twinlens.executors.rank import Rank
from twinlens.executors.split import Split

__all__ = ["Encode", "Preprocess", "Rank", "Split", "Stage"]
