"""Run one op on its kernel from eager code, with no graph to trace."""

import warnings
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from torch import Tensor
from torch.fx import Graph

from specfx.ir.errors import SpecfxWarning
from specfx.lowering.cpu.build import BuildError, load_library
from specfx.lowering.cpu.program import Program


def on_kernel(op: Any, tensors: list[Tensor], constants: tuple[Any, ...]) -> Tensor:
    """`op(*tensors, *constants)`, which has one result."""
    if not tensors[0].is_cpu:
        _warn(op, f"there is no kernel for {tensors[0].device.type}")
    elif program := _program(op, len(tensors), constants):
        return program(tensors, ())[0]
    result: Tensor = op(*tensors, *constants)
    return result


@lru_cache(maxsize=64)
def _program(op: Any, count: int, constants: tuple[Any, ...]) -> Callable[..., list[Tensor]] | None:
    segment = Graph()
    inputs = [segment.placeholder(f"input{index}") for index in range(count)]
    segment.output([segment.call_function(op, (*inputs, *constants))])
    try:
        return Program(segment, load_library())
    except BuildError as error:
        _warn(op, f"the CPU kernels are missing, since {error}")
        return None


def _warn(op: Any, cause: str) -> None:
    name = op.__name__.removesuffix(".default")
    warnings.warn(f"specfx: {name} runs its slower reference: {cause}", SpecfxWarning, stacklevel=1)
