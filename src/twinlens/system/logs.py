"""Logging that never holds users' content."""

import logging
import traceback

from twinlens.wire.errors import Code, ServiceError

log = logging.getLogger("twinlens")


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    log.handlers = [handler]
    log.setLevel(logging.INFO)
    log.propagate = False


def as_service_error(error: Exception, where: str) -> ServiceError:
    """What a client may see of an error. An unplanned one is logged without its message, which can quote input."""
    if isinstance(error, ServiceError):
        return error
    summary = f"{where} failed with {type(error).__name__}"
    log.error("%s\n%s", summary, "".join(traceback.format_tb(error.__traceback__)).rstrip())
    return ServiceError(Code.INTERNAL, summary)
