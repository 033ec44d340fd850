"""Flags made from the settings, so that each is defined once."""

import argparse
from collections.abc import Iterable
from typing import Any

from pydantic import ByteSize

from twinlens.pipeline.settings import FIELDS

# What decides the vectors and where they are computed.
MODEL_SETTINGS = (
    "model",
    "backend",
    "precision",
    "backend_options",
    "towers",
    "resize",
    "language",
    "threads",
    "cache_dir",
)


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add_setting_flags(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    for name in names:
        field = FIELDS[name]
        text = f"{field.description} {_describe_default(field.default)}"
        action = "store_true" if field.annotation is bool else "store"
        parser.add_argument(flag(name), action=action, default=argparse.SUPPRESS, help=text)


def given_settings(parsed: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(parsed).items() if name in FIELDS}


def _describe_default(value: object) -> str:
    match value:
        case ByteSize():
            return f"[{value.human_readable()}]"
        case tuple() if value:
            return f"[{','.join(value)}]"
        case str() | int() | float() if value:
            return f"[{value}]"
    return ""
