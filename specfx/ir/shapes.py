"""Facts about shapes and strides, found without adding guards.

Equal sizes are proved. The order of strides is read with every symbol at a large size, since a
size of 0 or 1 makes the order meaningless and not wrong.
"""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from specfx.ir.graph import SPLITS, aten, static_int, value_of
from specfx.ir.patterns import Bindings, Call, Name


def same_shape(left: Any, right: Any) -> bool:
    return len(left) == len(right) and statically_known_true(sym_eq(tuple(left), tuple(right)))


def same_type(left: Node, right: Node) -> bool:
    first, second = value_of((left, right))
    return bool(first.dtype == second.dtype) and same_shape(first.shape, second.shape)


def have_shapes(found: Bindings, **shapes: Any) -> bool:
    """Whether those of the names that a match has bound have these shapes."""
    return all(same_shape(value_of(found[n]).shape, shapes[n]) for n in shapes if found.get(n))


def same_size(left: Any, right: Any) -> bool:
    return bool(statically_known_true(left == right))


def first_result(node: Node) -> Any:
    value = value_of(node)
    return value[0] if isinstance(value, list | tuple) else value


def is_last_dim(dim: int, node: Node) -> bool:
    return dim in (-1, value_of(node).ndim - 1)


def from_the_end(dims: int | Iterable[int], ndim: int) -> Any:
    """Counted that way, a dimension keeps its number when those before it are flattened."""
    return dims % ndim - ndim if isinstance(dims, int) else [dim % ndim - ndim for dim in dims]


def width_of(node: Node) -> int | None:
    shape = value_of(node).shape
    return static_int(shape[-1]) if shape else None


def _at_a_large_size(number: Any) -> int:
    if not isinstance(number, torch.SymInt):
        return int(number)
    expression = number.node.expr
    return int(expression.xreplace(dict.fromkeys(expression.free_symbols, 1 << 20)))


def row_order(node: Node) -> list[int] | None:
    """The permutation that makes a value contiguous, if one that keeps its last dimension does."""
    value = value_of(node)
    sizes = [_at_a_large_size(size) for size in value.shape]
    strides = [_at_a_large_size(stride) for stride in value.stride()]
    order = list(range(value.ndim))
    if 0 in sizes:
        return order
    moving = [dim for dim in order[:-1] if sizes[dim] != 1]
    for place, dim in zip(moving, sorted(moving, key=lambda dim: -strides[dim]), strict=True):
        order[place] = dim
    expected = 1
    for dim in reversed(order):
        if sizes[dim] != 1 and strides[dim] != expected:
            return None
        expected *= sizes[dim]
    return order


def memory_order(node: Node) -> list[int]:
    """A dense value's dimensions, from the outermost to the innermost."""
    strides = [_at_a_large_size(stride) for stride in value_of(node).stride()]
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def is_contiguous(node: Node) -> bool:
    order = row_order(node)
    return order is not None and order == sorted(order)


@dataclass(frozen=True)
class Features:
    """`base[..., start:stop]`."""

    base: Node
    start: int
    stop: int


_SLICE = Call(aten.slice.Tensor, Name("base"), Name("dim"), Name("start"), Name("stop"))
_SPLIT = Call(SPLITS, Name("base"), Name("_"), Name("dim"))


def features_of(node: Node) -> Features | None:
    """Which features of another value this one is, whether by slice, split or chunk."""
    width = width_of(node)
    if width is None:
        return None
    if node.target is aten.alias.default:
        return Features(node.all_input_nodes[0], 0, width)
    for found in _SLICE.matches(node):
        start, whole = static_int(found["start"] or 0), width_of(found["base"])
        if is_last_dim(found["dim"], node) and start is not None and whole is not None:
            start = slice(start, None).indices(whole)[0]
            return Features(found["base"], start, start + width)
    if node.target is operator.getitem:
        parts, index = node.args
        for found in _SPLIT.matches(parts):
            start = static_int(sum(part.shape[-1] for part in value_of(parts)[:index]))
            if is_last_dim(found["dim"], node) and start is not None:
                return Features(found["base"], start, start + width)
    return None


def span_of(tensor: torch.Tensor) -> int:
    """The elements of memory from a tensor's first to its last, if it has any."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps)
