"""Follow the dimension that holds the tokens through one op."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from torch.fx import Node

from specfx.ir.comm import collectives
from specfx.ir.graph import arguments_of, aten, value_of
from specfx.ir.shapes import first_result, same_size
from specfx.passes.layouts.faults import Problem
from specfx.passes.locality import Locality, is_reshape, locality_of, works_across_tokens


def follow_tokens(node: Node, axes: Mapping[Node, int]) -> int | Problem:
    """Where the tokens lie in the result, given where they lie in some of the inputs."""
    source, axis = next(iter(axes.items()))
    if is_reshape(node):
        return _through_reshape(value_of(source).shape, axis, value_of(node).shape)
    if rule := _MOVES.get(node.target):
        return rule(node, axis) if len(set(axes.values())) == 1 else Problem.MIXES_TOKENS
    if locality := locality_of(node):
        return _through_local(node, locality, axes)
    return Problem.MIXES_TOKENS if works_across_tokens(node) else Problem.NO_RULE


def _through_reshape(before: Any, axis: int, after: Any) -> int | Problem:
    for dim, size in enumerate(after):
        in_place = same_size(math.prod(after[:dim]), math.prod(before[:axis]))
        if in_place and same_size(size, before[axis]):
            return dim
    return Problem.NO_RULE


def _through_local(node: Node, locality: Locality, axes: Mapping[Node, int]) -> int | Problem:
    from_end = {axis - value_of(source).ndim for source, axis in axes.items()}
    if len(from_end) > 1 or from_end & set(locality.dims) or set(axes) & set(locality.weights):
        return Problem.MIXES_TOKENS
    (axis,) = from_end
    drops_dims = first_result(node).ndim < locality.ndim
    return int(locality.ndim + axis - drops_dims * sum(dim < axis for dim in locality.dims))


def _transposed(node: Node, axis: int) -> int:
    swapped: Any = node.args[1:] or (0, -1)
    first, second = (int(dim % value_of(node).ndim) for dim in swapped)
    return {first: second, second: first}.get(axis, axis)


def _permuted(node: Node, axis: int) -> int:
    return [dim % value_of(node).ndim for dim in arguments_of(node)["dims"]].index(axis)


def _stacked(node: Node, axis: int) -> int:
    return axis + int(arguments_of(node)["dim"] % value_of(node).ndim <= axis)


_MOVES: dict[Any, Callable[[Node, int], int]] = {
    operator.getitem: lambda _, axis: axis,
    collectives.wait: lambda _, axis: axis,
    aten.t.default: _transposed,
    aten.transpose.int: _transposed,
    aten.permute.default: _permuted,
    aten.stack.default: _stacked,
    aten.expand.default: lambda node, axis: (
        axis + value_of(node).ndim - value_of(node.args[0]).ndim
    ),
}
