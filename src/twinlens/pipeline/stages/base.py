"""What runs a stage may ask of it."""

from abc import ABC, abstractmethod
from typing import Any

from twinlens.model.spec import ModelSpec
from twinlens.wire.messages import Request


class Stage(ABC):
    # None for a stage that serves every model.
    spec: ModelSpec | None = None

    @abstractmethod
    async def process(self, request: Request) -> None:
        """Work on the request in place."""

    @property
    def is_working(self) -> bool:
        """Whether it waits for something that has a deadline of its own, such as its device."""
        return False

    @property
    def is_unloaded(self) -> bool:
        return False

    def fault(self) -> str | None:
        """Why its replica must be restarted, if it must."""
        return None

    def status(self) -> dict[str, Any]:
        """What the gateway and the start-up report are told about it."""
        return {}

    async def close(self) -> None:  # noqa: B027  (most stages hold nothing)
        pass
