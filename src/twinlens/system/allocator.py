"""Tuning of glibc's allocator. Other C libraries lack these calls, and are left as they are."""

import ctypes
from contextlib import suppress
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_MADV_PAGEOUT = 21
_libc = ctypes.CDLL(None)


def keep_buffers_on_the_heap(cores: int) -> None:
    """By default each image-sized buffer is a fresh mapping, and its page faults triple the cost of a hop."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        _libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        # Every arena keeps its own high-water mark, and gRPC alone has a dozen threads. But each has one lock.
        _libc.mallopt(_M_ARENA_MAX, max(2, cores // 2))


def release_free_memory() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def release_code_pages() -> None:
    """Let Linux take back the code of a runtime that is not in use. It is read again when it next runs."""
    with suppress(OSError), Path("/proc/self/maps").open() as mappings:
        for span, access, *_, name in map(str.split, mappings):
            if access == "r-xp" and name.startswith("/"):
                start, end = (int(address, 16) for address in span.split("-"))
                _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_PAGEOUT)
