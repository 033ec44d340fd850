"""The one error that twinlens shows to people, and its status on each protocol."""

from enum import StrEnum
from typing import NamedTuple


class Code(StrEnum):
    INVALID = "invalid_input"
    TOO_LARGE = "too_large"
    UNAUTHENTICATED = "unauthenticated"
    FORBIDDEN = "forbidden"
    NOT_FOUND = "not_found"
    OVERLOADED = "overloaded"
    UNAVAILABLE = "unavailable"
    TIMEOUT = "timeout"
    SETUP = "setup"
    INTERNAL = "internal"


class Status(NamedTuple):
    grpc: str
    http: int
    retryable: bool


STATUSES = {
    Code.INVALID: Status("INVALID_ARGUMENT", 400, False),
    Code.TOO_LARGE: Status("OUT_OF_RANGE", 413, False),
    Code.UNAUTHENTICATED: Status("UNAUTHENTICATED", 401, False),
    Code.FORBIDDEN: Status("PERMISSION_DENIED", 403, False),
    Code.NOT_FOUND: Status("NOT_FOUND", 404, False),
    Code.OVERLOADED: Status("RESOURCE_EXHAUSTED", 429, True),
    Code.UNAVAILABLE: Status("UNAVAILABLE", 503, True),
    Code.TIMEOUT: Status("DEADLINE_EXCEEDED", 504, False),
    Code.SETUP: Status("FAILED_PRECONDITION", 500, False),
    Code.INTERNAL: Status("INTERNAL", 500, False),
}


class ServiceError(Exception):
    """A failure whose message is one line that names the cause and is safe to show a client."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message

    @property
    def status(self) -> Status:
        return STATUSES[self.code]

    @property
    def retryable(self) -> bool:
        return self.status.retryable
