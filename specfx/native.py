"""Compile a C++ library for this machine, once, into the user's cache."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from specfx.cache import DIGEST_LENGTH, cache_folder, read_entry, write_entry
from specfx.errors import Unavailable

FLAGS = ("-std=c++17", "-O2", "-fPIC", "-shared")
_BUILD_SECONDS = 600


def compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["g++"], ["c++"], ["clang++"]]:
        if path := shutil.which(command[0]):
            return [path, *command[1:]]
    if chosen:
        raise Unavailable(f"the C++ compiler {chosen[0]!r}, named by CXX, was not found")
    raise Unavailable("no C++ compiler was found (install g++, or set CXX)")


def load(command: Sequence[str], sources: Sequence[Path]) -> ctypes.CDLL:
    """`command` ends with a file of the first folder in `sources`. The others hold headers."""
    if isinstance(loaded := _load(tuple(command), tuple(sources), cache_folder()), str):
        raise Unavailable(loaded)
    return loaded


@functools.cache
def _load(command: tuple[str, ...], sources: tuple[Path, ...], folder: Path) -> ctypes.CDLL | str:
    """Or why not. A failure is remembered too, or each call of a sampler would build again."""
    try:
        return _build_and_load(command, sources, folder)
    except Unavailable as error:
        return str(error)


def _build_and_load(command: Sequence[str], sources: Sequence[Path], folder: Path) -> ctypes.CDLL:
    cached = folder / f"kernels-{_cache_key(command, sources)}.so"
    with suppress(OSError):
        if read_entry(cached):
            return ctypes.CDLL(str(cached))
    try:
        # Not in the cache, where a compiler that finds no room would look like a broken one.
        with tempfile.TemporaryDirectory(prefix="specfx-") as private:
            built, includes = Path(private, cached.name), [f"-I{each}" for each in sources[1:]]
            _run([*command[:-1], *includes, str(sources[0] / command[-1]), "-o", str(built)])
            with suppress(OSError):  # a cache that is read-only, full or not ours alone
                write_entry(cached, built.read_bytes())
                return ctypes.CDLL(str(cached))
            return ctypes.CDLL(str(built))
    except OSError as error:
        raise Unavailable(f"they could not be loaded ({error})") from error


def _cache_key(command: Sequence[str], sources: Sequence[Path]) -> str:
    machine = platform.system(), platform.machine(), platform.libc_ver()
    digest = hashlib.sha256(repr((command, _run([*command[:-1], "--version"]), machine)).encode())
    for source in (file for folder in sources for file in sorted(folder.iterdir())):
        digest.update(repr((source.name, source.read_bytes())).encode())
    return digest.hexdigest()[:DIGEST_LENGTH]


def _run(command: list[str]) -> str:
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_BUILD_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unavailable(f"{command[0]} did not run ({error})") from error
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[-1])
        raise Unavailable(f"{command[0]} failed ({cause})")
    return done.stdout
