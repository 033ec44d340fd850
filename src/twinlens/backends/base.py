"""What twinlens asks of a runtime: arrays in, arrays out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from twinlens.backends.devices import BackendSpec
from twinlens.model.spec import Precision, Tower

if TYPE_CHECKING:
    from twinlens.model import Model


@dataclass(frozen=True)
class Placement:
    """Where and how a tower runs."""

    spec: BackendSpec
    precision: Precision
    threads: int
    # The `backend_options` setting: options that only one runtime has.
    options: Mapping[str, str] = field(default_factory=dict)
    # Compile afresh and store nothing, as for a tower that is opened only to be measured.
    trial: bool = False
    # One of the runtime's `variants`.
    variant: str = ""


class Backend(Protocol):
    """One tower on one device."""

    @property
    def description(self) -> str:
        """What really runs the tower, for the start-up report: "openvino:CPU int8"."""

    @property
    def batch_sizes(self) -> tuple[int, ...]:
        """The only sizes that `run` takes, ascending."""

    @property
    def concurrency(self) -> int:
        """How many calls of `run` make progress at once. More are safe, and wait."""

    def run(self, batch: NDArray[Any], *, alone: bool = False) -> NDArray[np.float32]:
        """Turn uint8 [n, size, size, 3] pixels, or int32 [n, context_length] token ids, into [n, dimensions].

        `alone` says that no other work as urgent is waiting, so the call may spread over the whole device.
        """

    def close(self) -> None: ...


class Runtime(Protocol):
    """What each back end's module defines. Native code loads on first use, never on import."""

    def check(self, spec: BackendSpec) -> tuple[Precision, ...]:
        """The precisions that the device runs, the most exact first, or a SETUP error with a reason and a fix.

        The error's cause is a ModuleNotFoundError or NotImplementedError if trying again cannot help.
        """

    def open_backend(self, model: "Model", tower: Tower, placement: Placement) -> Backend: ...


@runtime_checkable
class HasVariants(Protocol):
    """What a runtime's module also defines if it has several ways to run one precision."""

    def variants(self, spec: BackendSpec, precision: Precision) -> tuple[str, ...]:
        """The ways that are worth measuring, the most exact first."""
