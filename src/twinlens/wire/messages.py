"""Jina's protocol buffers: the form that a DocumentArray takes over gRPC.

Stages work on these directly. Turning them into Documents and back costs more than the rest of a hop,
rewrites fields such as `granularity`, and allocates whatever shape a tensor claims.
"""

import signal
import threading
import warnings
from typing import TYPE_CHECKING, Any, TypeAlias

# Importing Jina warns, changes the warning filters and replaces the program's Ctrl-C handler.
_interrupt_handler, _format_warning = signal.getsignal(signal.SIGINT), warnings.formatwarning
with warnings.catch_warnings(record=True):
    from docarray import Document as Document
    from docarray.proto import docarray_pb2
    from jina.proto import jina_pb2
warnings.formatwarning = _format_warning
if _interrupt_handler is not None and threading.current_thread() is threading.main_thread():
    signal.signal(signal.SIGINT, _interrupt_handler)

if TYPE_CHECKING:
    Request: TypeAlias = Any
    Doc: TypeAlias = Any
    Status: TypeAlias = Any
else:
    Request = jina_pb2.DataRequestProto
    Doc = docarray_pb2.DocumentProto
    Status = jina_pb2.StatusProto

UNARY_METHOD = "/jina.JinaSingleDataRequestRPC/process_single_data"
STREAM_METHOD = "/jina.JinaRPC/Call"
DRY_RUN_METHOD = "/jina.JinaGatewayDryRunRPC/dry_run"
# Between the gateway and a replica.
WATCH_METHOD = "/twinlens.Replica/Watch"
METRICS_METHOD = "/twinlens.Replica/Metrics"
FINGERPRINT_KEY = "twinlens-fingerprint"
# Our client announces the size of a request with images, so that a full server need not receive it.
IMAGE_BYTES_KEY = "twinlens-image-bytes"

ENCODE = "/encode"
RANK = "/rank"
