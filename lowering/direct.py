"""Twins of the sampling ops that find their kernel themselves, for use outside a specfx graph."""

import warnings
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any

from torch import Tensor
from torch.fx import Graph

from specfx.ir import ops, sampling
from specfx.ir.errors import SpecfxWarning
from specfx.lowering.cpu.build import BuildError, load_library
from specfx.lowering.cpu.program import Program


def _on_kernel(op: Any, reference: Callable[..., Tensor]) -> Any:
    """An op like `op`. Being one, it works with tensor subclasses, tracers and other backends."""

    @wraps(reference)
    def run(*arguments: Any) -> Tensor:
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        if not tensors[0].is_cpu:
            _warn(op, f"there is no kernel for {tensors[0].device.type}")
        elif program := _program(op, len(tensors), arguments[len(tensors) :]):
            return program(tensors, ())[0]
        return reference(*arguments)

    run.__name__ += ops.ON_KERNEL_SUFFIX
    return ops.define(run, lambda *arguments: op(*arguments))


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


ON_KERNEL = {
    ops.filter_logits: _on_kernel(ops.filter_logits, sampling.filter_logits),
    ops.sample: _on_kernel(ops.sample, sampling.sample),
}
