"""Keeps work on a long list from holding up the event loop, and so every small call."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

_Result = TypeVar("_Result")

# Fewer take a few milliseconds.
MANY_ITEMS = 512
# One, since each further thread would take a further share of the interpreter from the loop.
_thread = ThreadPoolExecutor(1, "long-work")


async def run_aside_if_many(items: int, work: Callable[..., _Result], *arguments: Any) -> _Result:
    if items < MANY_ITEMS:
        return work(*arguments)
    return await asyncio.get_running_loop().run_in_executor(_thread, work, *arguments)
