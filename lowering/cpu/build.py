"""Choose the libraries of kernels that a model needs, and the flags for this processor."""

import ctypes
import threading
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from specfx import native
from specfx.errors import Unavailable
from specfx.ir.comm import link
from specfx.ir.ops.definition import DTYPES
from specfx.lowering.cpu import abi

SOURCES = Path(__file__).parent / "csrc"

# -ffp-contract=off: the compiler must not fuse differently in different tile shapes.
_FLAGS = [*native.FLAGS, "-ffp-contract=off", "-fno-math-errno", "-fopenmp"]
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]


class Library(NamedTuple):
    source: str
    functions: Sequence[str]
    dtypes: Sequence[torch.dtype] = DTYPES


# A model waits only for the first, the products in its dtype, and what its packed weights need.
LIBRARIES = {
    "plain": Library("program.cpp", abi.SMALL),
    **{str(dtype): Library("program.cpp", abi.PRODUCTS, [dtype]) for dtype in DTYPES},
    "packed": Library("program.cpp", abi.PACKED),
    "gguf": Library("gguf.cpp", abi.PACKED),
}

_loading = {name: threading.Lock() for name in LIBRARIES}


def load_library(name: str = "plain") -> ctypes.CDLL:
    with _loading[name]:
        try:
            return native.load(compiler_command(name), (SOURCES, link.SOURCES))
        except Unavailable:  # the processor may be newer than the compiler
            return native.load(compiler_command(name, dots=False), (SOURCES, link.SOURCES))


def libraries_for(dtypes: Container[torch.dtype], packed: bool) -> tuple[str, ...]:
    """For products in these `dtypes`. The first library runs the calls of all."""
    return "plain", *(str(each) for each in DTYPES if each in dtypes), *["packed"] * packed


def library_with(function: str, dtype: torch.dtype) -> str:
    return (
        str(dtype) if function in abi.PRODUCTS else "packed" if function in abi.PACKED else "plain"
    )


def start_loading(libraries: Iterable[str]) -> None:
    """Build on other cores while a model is traced. A failure shows when they are needed."""

    def load(library: str) -> None:
        with suppress(Unavailable):
            load_library(library)

    for library in libraries:
        threading.Thread(target=load, args=(library,), name="specfx kernels").start()


def compiler_command(name: str = "plain", dots: bool = True) -> tuple[str, ...]:
    """It ends with the name of the source."""
    flags = _instruction_set_flags()
    flags = [*flags, *_dot_product_flags(flags)] if dots and name == "packed" else flags
    source, functions, dtypes = LIBRARIES[name]
    return *native.compiler(), *_FLAGS, *flags, *abi.definitions(functions, dtypes), source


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
