"""How many processors this process may really use, and who goes first on them."""

import math
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def usable_cpus(root: Path = Path("/")) -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([allowed, *(math.ceil(quota) for quota in _cgroup_quotas(root))]))


def tower_threads(tower: str, count: int) -> ThreadPoolExecutor:
    """Those for images have a low priority, so that their bulk work does not delay a search phrase or a hop."""
    return ThreadPoolExecutor(count, tower, _give_way if tower == "image" else None)


def _give_way() -> None:
    # Elsewhere this would lower the whole process.
    if sys.platform == "linux":
        os.nice(10)


def _cgroup_quotas(root: Path) -> Iterator[float]:
    """The limit of each cgroup that holds this process, v1 or v2. An ancestor's limit binds too."""
    memberships = root / "proc/self/cgroup"
    if not memberships.exists():
        return
    for line in memberships.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            files = (folder / name for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
            match [word for file in files if file.exists() for word in file.read_text().split()]:
                case [quota, period] if quota.isdigit():
                    yield int(quota) / int(period)
