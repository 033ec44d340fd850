"""What a server says once it is ready."""

from dataclasses import dataclass
from typing import NamedTuple


class ServedModel(NamedTuple):
    name: str
    fingerprint: str
    # One for each encode replica that runs here.
    devices: list[str]


@dataclass(frozen=True)
class Report:
    # The first is the default. A stage that runs alone and serves every model has none.
    models: list[ServedModel]
    # Why each GPU that `auto` tried is not used.
    passed_over: list[str]
    # Empty for Immich, which speaks only HTTP.
    grpc: str
    http: str
    # Of each process as first started, by names such as "encode/rep-0".
    pids: dict[str, int]

    def __str__(self) -> str:
        rows = []
        for name, fingerprint, devices in self.models:
            rows += [("model", name), ("fingerprint", fingerprint), *(("device", each) for each in devices)]
        rows += [*(("not used", line) for line in self.passed_over), ("gRPC", self.grpc), ("HTTP", self.http)]
        return "\n".join(["twinlens is ready", *(f"  {label:<12} {value}" for label, value in rows if value)])
