"""Work on threads, a few items ahead of whoever takes the results."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from twinlens.system.cpus import usable_cpus

_In = TypeVar("_In")
_Out = TypeVar("_Out")


def in_threads(
    job: Callable[[_In], _Out], items: Iterable[_In], count: int = 0
) -> Generator[tuple[_In, _Out], None, None]:
    """Each item with its result, in order. By default there is a thread for each processor."""
    with ThreadPoolExecutor(count := count or usable_cpus()) as threads:
        begun = ((item, threads.submit(job, item)) for item in items)
        ahead = deque(islice(begun, 2 * count))
        while ahead:
            item, result = ahead.popleft()
            ahead.extend(islice(begun, 1))
            yield item, result.result()
