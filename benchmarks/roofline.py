"""The least time for some multiply-adds, with the kernels' own threads and instructions."""

import ctypes
import functools
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from specfx.lowering.cpu.build import SOURCES, compiler_command


@functools.cache
def _library() -> ctypes.CDLL:
    *compiler, _ = compiler_command()
    with tempfile.TemporaryDirectory() as folder:
        built, source = Path(folder, "roofline.so"), Path(__file__).with_suffix(".cpp")
        subprocess.run([*compiler, f"-I{SOURCES}", source, "-o", built], check=True)
        library = ctypes.CDLL(str(built))
    library.multiply_add.argtypes = [ctypes.c_int64, ctypes.c_bool, ctypes.c_int]
    return library


def multiply_add(products: int, dtype: torch.dtype) -> Callable[[], object]:
    """A function that does so many in registers."""
    given = products, dtype == torch.bfloat16, torch.get_num_threads()
    return functools.partial(_library().multiply_add, *given)
