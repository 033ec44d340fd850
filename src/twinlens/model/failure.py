"""Other libraries' start-up failures, as one line."""

from collections.abc import Iterator
from contextlib import contextmanager

from twinlens.wire.errors import Code, ServiceError


@contextmanager
def as_setup_error(what: str, fix: str = "") -> Iterator[None]:
    """Parsers, HTTP clients and runtimes each have errors of their own, often of many lines."""
    try:
        yield
    except ServiceError:
        raise
    except Exception as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:400]
        message = f"{what}: {cause.rstrip('.') or type(error).__name__}"
        raise ServiceError(Code.SETUP, f"{message}; {fix}" if fix else message) from error
