"""How the pipeline reaches a stage, wherever that runs."""

from typing import Any, Protocol, TypeAlias

from twinlens.pipeline.flow_file import Role
from twinlens.wire.errors import ServiceError
from twinlens.wire.messages import Request

# Between two replicas a request stays bytes: nothing reads it there, and its pixels are costly to copy.
Message: TypeAlias = "Request | bytes"


class CallLost(ServiceError):
    """The replicas that took the call stopped or hung while they had it, perhaps because of it."""


class Link(Protocol):
    # None for a user's own executor.
    role: Role | None
    # Those that it adds to the Flow.
    endpoints: set[str]
    # How many calls have been lost. A replica may still be at work on one.
    losses: int

    @property
    def statuses(self) -> list[dict[str, Any]]:
        """The latest of each replica that takes work."""

    def spread(self, kind: str) -> float:
        """How many times slower the slowest replica is than the fastest."""

    def serves(self, endpoint: str) -> bool: ...

    async def call(self, message: Message, kind: str, items: int, attempts: int) -> Message:
        """Calls of one `kind` take about as long for each of their `items`."""


def as_request(message: Message) -> Request:
    return Request.FromString(message) if isinstance(message, bytes) else message
