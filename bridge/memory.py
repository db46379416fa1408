"""How much a solve may allocate."""

from __future__ import annotations

import time
from functools import lru_cache

SHARE = 0.75  # of the memory that is free


def budget() -> int:
    return _budget(int(time.monotonic() * 20))


@lru_cache(maxsize=1)
def _budget(moment: int) -> int:
    """Asking the system takes as long as a small solve, so an answer serves for a moment."""
    import psutil

    return int(SHARE * psutil.virtual_memory().available)


def size(count: float) -> str:
    """A number of bytes, for a message."""
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:,.1f} TiB"
