"""Machine code on disk. Any entry, or the whole folder, may be deleted at any time."""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

LIMIT = 256 * 2**20  # bytes
_DIGEST_SIZE = 32


def folder() -> Path:
    if chosen := os.environ.get("BRIDGE_CACHE_DIR"):
        return Path(chosen, "kernels")
    import platformdirs

    return platformdirs.user_cache_path("bridge") / "kernels"


def cached(identity: str, make: Callable[[], bytes]) -> bytes:
    """What `make` returns. `identity` must hold everything that this depends on."""
    key = hashlib.sha256(identity.encode()).hexdigest()
    code = None
    # A cache that cannot be found, read or written only costs time.
    with suppress(ImportError, OSError):
        path = folder() / f"{key}.kernel"
        entry = path.read_bytes()
        if entry[:_DIGEST_SIZE] == _digest(key, entry[_DIGEST_SIZE:]):
            code = entry[_DIGEST_SIZE:]
            path.touch()
    if code is None:
        code = make()
        with suppress(ImportError, OSError):
            _store(folder() / f"{key}.kernel", _digest(key, code) + code)
    return code


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _store(path: Path, entry: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".kernel", delete=False) as file:
        file.write(entry)
    os.replace(file.name, path)
    # Listing a full cache takes as long as compiling. So it is done by chance, which the digest
    # supplies, about once for each 64th of the limit that is written.
    if int.from_bytes(entry[:8]) * LIMIT > len(entry) * 64 << 64:
        return
    entries = [(other.stat(), other) for other in path.parent.glob("*.kernel")]
    total = 0
    for status, other in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > LIMIT:
            other.unlink(missing_ok=True)
