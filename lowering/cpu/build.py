"""Compile the kernels for this machine, once, into a per-user cache."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import torch

from specfx.cache import DIGEST_LENGTH, cache_folder, read_entry, write_entry
from specfx.lowering.base import Unavailable
from specfx.lowering.cpu import abi

SOURCES = Path(__file__).parent / "csrc"

# -ffp-contract=off: the compiler must not fuse differently in different tile shapes.
_FLAGS = [
    "-std=c++17",
    "-O2",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fopenmp",
    "-fPIC",
    "-shared",
]
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
_BUILD_SECONDS = 600

# Each library's source. Only models that have packed weights wait for the last two.
LIBRARIES = {"plain": "program.cpp", "packed": "program.cpp", "gguf": "gguf.cpp"}

_loading = {name: threading.Lock() for name in LIBRARIES}


def load_library(name: str = "plain") -> ctypes.CDLL:
    with _loading[name]:
        loaded = _load(command := compiler_command(name), cache_folder())
        if isinstance(loaded, str) and (older := compiler_command(name, dots=False)) != command:
            loaded = _load(older, cache_folder())  # the processor may be newer than the compiler
    if isinstance(loaded, str):
        raise Unavailable(loaded)
    return loaded


def libraries_for(packed: bool) -> list[str]:
    return ["plain", "packed"] if packed else ["plain"]


def start_loading(packed: bool) -> None:
    """Build on other cores while a model is traced. A failure shows when they are needed."""

    def load(library: str) -> None:
        with suppress(Unavailable):
            load_library(library)

    for library in libraries_for(packed):
        threading.Thread(target=load, args=(library,), name="specfx kernels").start()


def compiler_command(name: str = "plain", dots: bool = True) -> tuple[str, ...]:
    """It ends with the name of the source."""
    flags = _instruction_set_flags()
    flags = [*flags, *_dot_product_flags(flags)] if dots and name == "packed" else flags
    return (
        *_compiler(),
        *_FLAGS,
        *flags,
        *abi.definitions(name != "plain"),
        LIBRARIES[name],
    )


def _dot_product_flags(flags: list[str]) -> list[str]:
    """For the instruction that adds up products of bytes, on vectors of the size of `flags`."""
    has = torch.cpu.get_capabilities()
    if "-mavx512f" in flags:
        return ["-mavx512vnni"] if has.get("avx512_vnni") else []
    if "-mavx2" in flags:
        return ["-mavxvnni"] if has.get("avx_vnni") else []
    return ["-march=armv8.2-a+dotprod"] if has.get("dot") else []


def _instruction_set_flags() -> list[str]:
    """The instructions that ATen itself uses, so that ATEN_CPU_CAPABILITY limits both."""
    capability = torch.backends.cpu.get_cpu_capability()
    if capability == "AVX512":
        return (
            [*_AVX512, "-mavx512bf16"]
            if torch.cpu.get_capabilities().get("avx512_bf16")
            else _AVX512
        )
    return _AVX2 if capability == "AVX2" else []


def _compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["g++"], ["c++"], ["clang++"]]:
        if path := shutil.which(command[0]):
            return [path, *command[1:]]
    if chosen:
        raise Unavailable(f"the C++ compiler {chosen[0]!r}, named by CXX, was not found")
    raise Unavailable("no C++ compiler was found (install g++, or set CXX)")


@functools.cache
def _load(command: tuple[str, ...], folder: Path) -> ctypes.CDLL | str:
    """Or why not. A failure is remembered too, or each call of a sampler would build again."""
    try:
        return _build_and_load(command, folder)
    except Unavailable as error:
        return str(error)


def _build_and_load(command: tuple[str, ...], folder: Path) -> ctypes.CDLL:
    cached = folder / f"kernels-{_cache_key(command)}.so"
    with suppress(OSError):
        if read_entry(cached):
            return ctypes.CDLL(str(cached))
    try:
        # Not in the cache, where a compiler that finds no room would look like a broken one.
        with tempfile.TemporaryDirectory(prefix="specfx-") as private:
            built = Path(private, cached.name)
            _run([*command[:-1], str(SOURCES / command[-1]), "-o", str(built)])
            with suppress(OSError):  # a cache that is read-only, full or not ours alone
                write_entry(cached, built.read_bytes())
                return ctypes.CDLL(str(cached))
            return ctypes.CDLL(str(built))
    except OSError as error:
        raise Unavailable(f"they could not be loaded ({error})") from error


def _cache_key(command: tuple[str, ...]) -> str:
    machine = platform.system(), platform.machine(), platform.libc_ver()
    digest = hashlib.sha256(repr((command, _run([*command[:-1], "--version"]), machine)).encode())
    for source in sorted(SOURCES.iterdir()):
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
