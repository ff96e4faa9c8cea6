"""The kernel calls for one node at given sizes, on buffers that are only numbered.

Meta tensors do the bookkeeping: PyTorch works out each view, and a storage names a buffer. That is
slow, but layers repeat, so one template serves all nodes that do the same to the same layouts.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.fx import Node
from torch.fx.node import map_arg

from specfx.errors import ArgumentError
from specfx.ir import ops
from specfx.lowering.cpu import abi, collectives, glue, packed
from specfx.lowering.cpu.kernels import KERNELS

Refusal = Callable[[Any, Sequence[Any]], str | None]  # of an op and its arguments


class Strided(NamedTuple):
    """The form of a tensor. Of a tuple it is its members' forms, and a constant is its own."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype


class Widened(NamedTuple):
    """The form of a weight that is never made, since its readers' kernels take its operands."""

    op: Any
    operands: tuple[Any, ...]


class Template(NamedTuple):
    """It numbers the buffers of the node's operands first, in their order, and then its own."""

    form: Any  # of the result
    buffers: list[int]  # of each tensor in the result
    sizes: list[int]  # of its own buffers, in bytes
    calls: list[abi.Encoded]


def template_for(node: Node, forms: Sequence[Any], refusal: Refusal) -> Template:
    """`forms` has one for each node among the arguments."""
    numbers: dict[UntypedStorage, int] = {}
    packing = packed.Planner()

    def number_of(tensor: Tensor) -> int:
        return numbers.setdefault(tensor.untyped_storage(), len(numbers))

    def made(form: Any) -> Any:
        if isinstance(form, Widened):
            return packing.widened(form.op, *map(made, form.operands))
        if not isinstance(form, Strided):
            return tuple(map(made, form)) if isinstance(form, tuple) else form
        tensor = torch.empty_strided(form.shape, form.strides, dtype=form.dtype, device="meta")
        tensor = tensor.as_strided(*form[:3]) if form.offset else tensor
        number_of(tensor)
        return tensor

    def form_of(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return tuple(map(form_of, value)) if isinstance(value, tuple | list) else value
        buffers.append(number_of(value))
        return Strided(value.shape, value.stride(), int(value.storage_offset()), value.dtype)

    operands, buffers = iter([*map(made, forms)]), list[int]()
    given = len(numbers)
    arguments, keywords = map_arg((node.args, node.kwargs), lambda _: next(operands))
    result, calls = _calls_of(node.target, arguments, keywords, refusal)
    form = Widened(node.target, form_of(arguments)) if result is None else form_of(result)
    due = (call for call in calls if call.first.numel() or call.label)
    encoded = [abi.encode(packing(call), number_of) for call in due]
    return Template(form, buffers, [each.nbytes() for each in numbers][given:], encoded)


def _calls_of(
    op: Any, arguments: Any, keywords: Any, refusal: Refusal
) -> tuple[Any, list[abi.Call]]:
    """And the result, which is None for a widening."""
    if op in glue.OPS:
        return glue.plan(op, arguments, keywords)
    if op in collectives.PLANS:
        return collectives.PLANS[op](*arguments)
    if (definition := ops.DEFINITIONS.get(op)) is None:
        return op(*arguments, **keywords), []
    if reason := refusal(op, arguments):
        raise ArgumentError(f"{definition.name} cannot take these inputs: {reason}")
    if op in ops.WIDENINGS:
        return None, []
    operands = definition.named(arguments)
    result = definition.fake(**operands)  # the dispatcher would take longer
    return result, KERNELS[op].emit(result, **operands)
