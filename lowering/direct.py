"""Run the sampling ops on their kernels outside a specfx graph."""

import inspect
import warnings
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from torch import Tensor
from torch.fx import Graph

from specfx.errors import SpecfxWarning
from specfx.ir import ops, sampling
from specfx.lowering import npu, triton
from specfx.lowering.cpu.build import BuildError, load_library
from specfx.lowering.cpu.program import Program


def _on_kernel(op: Any, reference: Callable[..., Tensor]) -> Any:
    """A twin of `op` that takes a lowering last.

    Being an op, it works with tensor subclasses, tracers and other backends.
    """

    def run(*given: Any) -> Tensor:
        *arguments, lowering = given
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        if lowering == "triton" or (lowering == "auto" and tensors[0].is_cuda):
            return _on_triton(op, *arguments)
        if lowering == "npu" or (lowering == "auto" and tensors[0].device.type == "npu"):
            if isinstance(result := npu.run_sampler(op, arguments), Tensor):
                return result
            _warn(op, result)
        elif not tensors[0].is_cpu:
            _warn(op, f"there is no kernel for {tensors[0].device.type}")
        elif program := _program(op, len(tensors), tuple(arguments[len(tensors) :])):
            return program(tensors, ())[0]
        return reference(*arguments)

    own = inspect.signature(reference)
    last = inspect.Parameter("lowering", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=str)
    vars(run)["__signature__"] = own.replace(parameters=[*own.parameters.values(), last])
    run.__name__ = reference.__name__
    return ops.define(run, lambda *given: op(*given[:-1]), suffix=ops.ON_KERNEL_SUFFIX)


def accept_drafts(chosen: Tensor, drafts: Tensor, counts: Tensor) -> Tensor:
    """Only on a GPU, where each of the reference's steps is a launch, is a kernel worth having."""
    if chosen.is_cuda:
        return _on_triton(ops.accept_drafts, chosen, drafts, counts)
    return sampling.accept_drafts(chosen, drafts, counts)


def _on_triton(op: Any, *arguments: Any) -> Tensor:
    try:
        op = triton.load_kernels(arguments[0].device).TWINS[op]
    except triton.Unavailable as error:
        _warn(op, f"the Triton kernels are missing, since {error}")
    result: Tensor = op(*arguments)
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


ON_KERNEL = {
    ops.filter_logits: _on_kernel(ops.filter_logits, sampling.filter_logits),
    ops.sample: _on_kernel(ops.sample, sampling.sample),
}
