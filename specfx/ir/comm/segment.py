"""Memory that the ranks of one host share, and that nobody else can reach.

Its file never has a name, so it vanishes with the last rank, however that ends. The other ranks
open it through the first rank's descriptor in /proc, which the system allows only to the same user.
"""

import ctypes
import fcntl
import mmap
import os
import secrets
import tempfile
from pathlib import Path
from typing import IO, NamedTuple

FOLDER = "/dev/shm"
_TOKEN_BYTES = 16


class Invitation(NamedTuple):
    path: str
    token: bytes  # with which the file begins


def host_identity() -> tuple[object, ...]:
    """Containers with processes or a network of their own count as hosts of their own."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return boot, os.getuid(), *(os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net"))


class Segment:
    def __init__(self, file: IO[bytes], rank: int) -> None:
        self._file, self.descriptor = file, file.fileno()
        self._memory = mmap.mmap(self.descriptor, 0)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        # The others take this rank for ended once its byte is no longer locked.
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)

    def __del__(self) -> None:
        self._file.close()

    @staticmethod
    def create(size: int) -> "Segment":
        """For the first rank."""
        file = tempfile.TemporaryFile(buffering=0, dir=FOLDER)  # noqa: SIM115
        # Now, since a page that the folder has no room for would end the process later.
        os.posix_fallocate(file.fileno(), 0, size)
        file.write(secrets.token_bytes(_TOKEN_BYTES))
        return Segment(file, 0)

    @staticmethod
    def join(invitation: Invitation, rank: int) -> "Segment":
        file = open(invitation.path, "r+b", buffering=0)  # noqa: SIM115
        if file.read(_TOKEN_BYTES) != invitation.token:
            raise OSError(f"{invitation.path} is not the first rank's segment")
        return Segment(file, rank)

    @property
    def invitation(self) -> Invitation:
        return Invitation(f"/proc/{os.getpid()}/fd/{self.descriptor}", self._memory[:_TOKEN_BYTES])
