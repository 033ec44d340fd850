"""Which endpoint and which model a call asks for."""

from collections.abc import Sequence
from pathlib import PurePath

from twinlens.model.names import canonical_name
from twinlens.wire.errors import Code, ServiceError
from twinlens.wire.messages import ENCODE, RANK


def read_endpoint(asked: str) -> tuple[str, str | None]:
    """The endpoint, and the model if its name follows, as in /encode/MODEL."""
    for ours in (ENCODE, RANK):
        if asked.startswith(f"{ours}/"):
            return ours, asked.removeprefix(f"{ours}/")
    return ENCODE if asked in ("", "/") else asked, None


def resolve_model(name: str | None, served: Sequence[str]) -> str:
    """Which of the served models is meant: by its name, another spelling, or its last part if that is unique."""
    if not name or name in served:
        return name or served[0]
    key = canonical_name(name).lower()
    meant = [
        each
        for each in served
        if key in (canonical_name(form).lower() for form in (each, PurePath(each).name))
    ]
    if len(meant) != 1:
        raise ServiceError(Code.NOT_FOUND, f"this server has {' and '.join(served)}, not {name[:100]!r}")
    return meant[0]
