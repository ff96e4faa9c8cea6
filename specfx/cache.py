"""The user's cache of built kernels and compiled graphs. Loading either runs code.

So an entry is read only if nobody else could have written it, and if it ends with the checksum of
its name and content. It is moved into place whole, which lets processes write at the same time.
"""

import hashlib
import os
import stat
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

MAX_BYTES = 256 << 20

DIGEST_LENGTH = 24  # of the key, in an entry's name
IMPORTED_AT = time.time()  # source that is newer may not be what this process runs

# The folder may be one that holds other files too.
_DIGEST = "[0-9a-f]" * DIGEST_LENGTH
_PATTERNS = (f"kernels-{_DIGEST}.so", f"graph-*-{_DIGEST}.pickle", "specfx-*.partial")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class Entry(NamedTuple):
    last_used: float
    size: int
    path: Path


def cache_folder() -> Path:
    if chosen := os.environ.get("SPECFX_CACHE_DIR"):
        return Path(chosen).absolute()
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(caches, "specfx").absolute()


def read_entry(path: Path) -> bytes | None:
    """None if the entry is missing or damaged, or may be somebody else's."""
    try:
        require_private(path.parent, path.parent.stat())
        with path.open("rb") as file:
            require_private(path, os.fstat(file.fileno()))
            stored = file.read()
    except OSError:
        return None
    with suppress(OSError):  # a read-only cache still serves
        os.utime(path)
    content, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
    return content if checksum == _checksum(path, content) else None


def write_entry(path: Path, content: bytes) -> None:
    """Store an entry, and make room for it by removing those that were used longest ago."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    require_private(path.parent, path.parent.stat())
    descriptor, partial = tempfile.mkstemp(".partial", "specfx-", path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content + _checksum(path, content))
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)
    total = 0
    for entry in entries(path.parent):
        if (total := total + entry.size) > MAX_BYTES and entry.path != path:
            entry.path.unlink(missing_ok=True)


def entries(folder: Path) -> list[Entry]:
    """The most recently used comes first."""
    found = []
    for path in (path for pattern in _PATTERNS for path in folder.glob(pattern)):
        with suppress(FileNotFoundError):  # another process has just removed it
            if stat.S_ISREG((status := path.lstat()).st_mode):
                found.append(Entry(status.st_mtime, status.st_size, path))
    return sorted(found, reverse=True)


def require_private(path: Path, status: os.stat_result) -> None:
    if status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"{path} can be written by other users")


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()
