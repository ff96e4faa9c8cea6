"""Run the sampling ops on their kernels outside a specfx graph."""

import warnings
from functools import partial
from typing import Any

from torch import Tensor

from specfx.errors import SpecfxWarning, Unavailable
from specfx.ir import ops
from specfx.lowering import lowering_for


def _on_kernel(op: Any) -> Any:
    """A twin of `op` that takes a lowering last.

    Being an op, it works with tensor subclasses, tracers and other backends.
    """

    def run(lowering: str, **operands: Any) -> Any:
        return _run(op, lowering, *operands.values())

    return ops.twin_of(op, ops.DEFINITIONS[op].name + ops.ON_KERNEL_SUFFIX, run, "str lowering")


def _run(op: Any, asked: str, *arguments: Any) -> Any:
    lowering = lowering_for(asked, arguments[0].device)
    try:
        return lowering.run(op, *arguments)
    except Unavailable as error:
        name = op.__name__.removesuffix(".default")
        message = f"specfx: {name} runs its slower reference, not the {lowering.title}: {error}"
        warnings.warn(message, SpecfxWarning, stacklevel=1)
        return op(*arguments)


def accept_drafts(chosen: Tensor, drafts: Tensor, counts: Tensor) -> Tensor:
    """Only on a GPU, where each of the reference's steps is a launch, is a kernel worth having."""
    run = partial(_run, ops.accept_drafts, "auto") if chosen.is_cuda else ops.accept_drafts
    result: Tensor = run(chosen, drafts, counts)
    return result


ON_KERNEL = {op: _on_kernel(op) for op in (ops.filter_logits, ops.sample)}
