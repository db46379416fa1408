"""How much a solve may allocate, and how much a cache may hold."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Hashable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
SHARE = 0.75  # of the memory that is free, which leaves room to work with the result
# By the controller's name in /proc/self/cgroup, which version 2 leaves empty: the file of a group's
# limit, and the entry of memory.stat for what it holds and cannot drop.
_GROUPS = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def budget() -> int:
    return _budget(int(time.monotonic() * 4))


def fits(needed: float) -> bool:
    return needed <= 2**24 or needed <= budget()


@lru_cache(maxsize=1)
def _budget(moment: int) -> int:
    """Asking the system takes as long as a small solve, so an answer serves for a moment."""
    if sys.platform == "linux":
        return int(SHARE * min(free_on_linux(Path("/"))))
    import psutil

    return int(SHARE * psutil.virtual_memory().available)


def free_on_linux(root: Path) -> Iterator[int]:
    """In the machine, and under each limit that a container or a batch system has set."""
    yield 1024 * _entry(root / "proc/meminfo", "MemAvailable:|MemFree:")
    groups = ""
    with suppress(OSError):
        groups = (root / "proc/self/cgroup").read_text()
    for controller, path in re.findall(r"^\d+:(memory|):/(.*)", groups, re.MULTILINE):
        limit, held = _GROUPS[controller]
        for group in (Path(path), *Path(path).parents):
            folder = root / "sys/fs/cgroup" / controller / group
            with suppress(OSError, ValueError):  # it has no limit, or is out of sight
                yield int((folder / limit).read_text()) - _entry(folder / "memory.stat", held)


def _entry(file: Path, names: str) -> int:
    return max(map(int, re.findall(rf"^(?:{names}) +(\d+)", file.read_text(), re.MULTILINE)))


def size(count: float) -> str:
    """A number of bytes, for a message."""
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:,.1f} TiB"


def remember(cache: dict[Hashable, T], key: Hashable, value: T, most: int) -> T:
    """Add to a cache that holds only the `most` values that were added last."""
    cache.pop(key, None)
    cache[key] = value
    for old in list(cache)[:-most]:
        cache.pop(old, None)  # as another thread may have done
    return value
