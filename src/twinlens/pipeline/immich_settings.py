"""The settings of a server for Immich, which also come from the variables of Immich's own service."""

import os
from typing import Any

from twinlens.pipeline.settings import ImmichSettings
from twinlens.wire.errors import Code, ServiceError

_SETTINGS = {
    "IMMICH_HOST": "host",
    "IMMICH_PORT": "http_port",
    "MACHINE_LEARNING_CACHE_FOLDER": "immich_cache",
    "MACHINE_LEARNING_MODEL_TTL": "idle_timeout",
    "MACHINE_LEARNING_MODEL_REVISION": "revision",
    "MACHINE_LEARNING_PRELOAD__CLIP__VISUAL": "preload_image",
    "MACHINE_LEARNING_PRELOAD__CLIP__TEXTUAL": "preload_text",
}
# Immich's requests and its way of preparing decide the first three. One gateway keeps count of the towers.
_FIXED = {"model", "resize", "language", "gateways", "stage"}


def settle_for_immich(
    flow: dict[str, Any], overrides: dict[str, Any]
) -> tuple[ImmichSettings | None, dict[str, Any]]:
    """Its settings, if the Flow is for Immich, and the overrides with Immich's variables beneath them."""
    given = flow | overrides
    if not ImmichSettings.among(given).immich:
        if stray := given.keys() & ImmichSettings.model_fields.keys() - {"immich"}:
            raise ServiceError(Code.SETUP, f"{min(stray)} is a setting of `twinlens serve immich`")
        return None, overrides
    if fixed := given.keys() & _FIXED:
        raise ServiceError(Code.SETUP, f"a server for Immich takes no {min(fixed)} setting")
    # There is no gRPC port, so `port` can only mean the other.
    port = {"http_port": overrides["port"]} if "port" in overrides else {}
    overrides = _from_immichs_variables() | port | overrides | {"port": 0, "gateways": 1}
    return ImmichSettings.among(flow | overrides), overrides


def _from_immichs_variables() -> dict[str, Any]:
    found = {name: value for variable, name in _SETTINGS.items() if (value := os.environ.get(variable))}
    if "host" in found:
        found["host"] = found["host"].strip("[]")
    # For Immich, a negative time means never, as 0 does for both.
    if found.get("idle_timeout", "").startswith("-"):
        found["idle_timeout"] = "0"
    return found
