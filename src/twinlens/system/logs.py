"""Logging that never holds users' content."""

import logging
import traceback

from twinlens.wire.errors import Code, ServiceError

log = logging.getLogger("twinlens")
_MOST_FRAMES = 30


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    log.handlers = [handler]
    log.setLevel(logging.INFO)
    log.propagate = False


def as_service_error(error: Exception, where: str, *, log_message: bool = False) -> ServiceError:
    """What a client may see of an error. An unplanned one is logged without its message, which can quote input."""
    if isinstance(error, ServiceError):
        return error
    summary = f"{where} failed with {type(error).__name__}"
    frames = "".join(traceback.format_tb(error.__traceback__, limit=-_MOST_FRAMES)).rstrip()
    log.error("%s\n%s", f"{summary}: {error}" if log_message else summary, frames)
    return ServiceError(Code.INTERNAL, summary)
