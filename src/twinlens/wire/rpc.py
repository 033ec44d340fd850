"""The calling side of gRPC, for the client and the gateway."""

from typing import Any

from .errors import STATUSES, Code, ServiceError

CODE_KEY = "twinlens-code"
_CODES = {status.grpc: code for code, status in STATUSES.items()} | {"CANCELLED": Code.UNAVAILABLE}

# Short back-off, so that a restarted peer is used as soon as it listens.
CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.http2.max_frame_size", (16 << 20) - 1),
    ("grpc.use_local_subchannel_pool", 1),
)


def from_rpc_error(error: Any) -> ServiceError:
    message = error.details() or error.code().name
    for key, value in error.trailing_metadata() or ():
        if key == CODE_KEY:
            return ServiceError(Code(value), message)
    # gRPC itself refuses a long message, with the status that otherwise means "try again".
    if "larger than max" in message:
        return ServiceError(Code.TOO_LARGE, f"the request is over the server's max_request_bytes: {message}")
    return ServiceError(_CODES.get(error.code().name, Code.INTERNAL), message)
