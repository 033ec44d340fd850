"""Image and text vectors from CLIP-family models, and reranking of one by the other."""

import os

# These libraries call outside hosts unless told otherwise, some of them on import.
os.environ.update(
    JINA_OPTOUT_TELEMETRY="1",
    ORT_DISABLE_TELEMETRY="1",
    OPENVINO_TELEMETRY_OPTOUT="1",
    HF_HUB_DISABLE_TELEMETRY="1",
)
