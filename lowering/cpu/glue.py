"""Small ATen ops between two kernels, which would cut a segment in two at every layer."""

import operator
from collections.abc import Mapping, Sequence, Set
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from specfx.errors import ArgumentError
from specfx.ir.editing import insert, insert_typed, replace_results
from specfx.ir.graph import (
    aten,
    is_plain_view,
    is_row_major,
    mutates,
    reachable,
    static_int,
    value_of,
)
from specfx.ir.ops.definition import INDEX, why_unreadable
from specfx.ir.shapes import memory_order, same_shape
from specfx.lowering import pointwise
from specfx.lowering.cpu.abi import ACTIVATIONS, MAX_DIMS, POINTWISE, Call
from specfx.lowering.cpu.collectives import copy_rows

_PICK, _JOIN, _CLEAR = aten.index.Tensor, aten.cat.default, aten.masked_fill.Scalar
_WRITE, _CAST = aten.index_copy_.default, aten._to_copy.default
OPS = {*pointwise.OPS, _PICK, _JOIN, _CLEAR, _WRITE}


def between(kernels: Set[Node], device: str) -> set[Node]:
    """The nodes that a kernel can run, on a path of such from one of `kernels` to another.

    A path may also start at a pick, or where positions become floats, as a rotary table does. After
    a write to a cache nothing may run ahead of a segment, so there any path to a kernel does.
    """

    def joins(node: Node) -> bool:
        return node.target is operator.getitem or is_plain_view(node) or _fits(node, device)

    nodes = next(iter(kernels)).graph.nodes if kernels else ()
    starts = [n for n in nodes if (n.target is _PICK or _casts_integers(n, device)) and joins(n)]
    reached = set(reachable([*kernels, *starts], lambda node: filter(joins, node.users)))
    writes = {node for node in reached if node.target is _WRITE}
    first_write = min(filter(mutates, kernels | writes), default=None)

    def is_inside(node: Node) -> bool:
        return node in reached or (first_write is not None and node > first_write and joins(node))

    leading = reachable(kernels | writes, lambda node: filter(is_inside, node.all_input_nodes))
    return {node for node in leading if node.target in OPS}


def _fits(node: Node, device: str) -> bool:
    if node.target not in OPS or not 0 < value_of(node).ndim <= MAX_DIMS:
        return False
    if node.target is _PICK:
        return picks_rows(node, device)
    if node.target is _CLEAR:
        return _clears_rows(node, device)
    if node.target is _WRITE:
        return _writes_slots(node, device)
    if node.target is _JOIN:
        result, parts = value_of((node, node.args[0]))
        are_alike = all(part.ndim == result.ndim and part.dtype == result.dtype for part in parts)
        return are_alike and is_row_major(result) and pointwise.are_readable(parts, device)
    is_known = _casts_integers(node, device) or pointwise.fits(node, device)
    return is_known and is_row_major(value_of(node).permute(memory_order(node)))


def _casts_integers(node: Node, device: str) -> bool:
    return (
        node.target is _CAST
        and not why_unreadable(value_of(node.args[0]), INDEX, device)
        and not why_unreadable(value_of(node), [torch.float32], device)
    )


def picks_rows(node: Node, device: str) -> bool:
    """`x[:, ids]` of one sequence, as a model takes the tokens whose logits are wanted."""
    x, (*whole, ids) = value_of(node.args)
    return (
        pointwise.are_readable([x], device)
        and len(whole) == x.ndim - 2
        and all(index is None and static_int(x.shape[dim]) == 1 for dim, index in enumerate(whole))
        and not why_unreadable(ids, INDEX, device)
        and ids.ndim == 1
        and is_row_major(value_of(node))
    )


def _clears_rows(node: Node, device: str) -> bool:
    """As a slice of an embedding does for the tokens of other ranks."""
    x, mask, value = value_of(node.args)
    return (
        repr(value) in ("0", "0.0")
        and pointwise.are_readable([x], device)
        and not why_unreadable(mask, [torch.bool], device)
        and same_shape(mask.shape, (*x.shape[:-1], 1))
        and is_row_major(value_of(node))
    )


def _writes_slots(node: Node, device: str) -> bool:
    """Of a static cache. With users, its result would have to leave the segment as an input."""
    cache, dim, slots, new = value_of(node.args)
    return (
        not node.users
        and cache.ndim > 1
        and (dim % cache.ndim, slots.ndim, new.ndim) == (cache.ndim - 2, 1, cache.ndim)
        and pointwise.are_readable([cache, new], device)
        and not why_unreadable(slots, INDEX, device)
        and is_row_major(cache)
    )


def in_row_order(node: Node) -> Node:
    """The same op on permuted operands, whose result is permuted back."""
    if is_row_major(value_of(node)):
        return node
    order = memory_order(node)

    def permuted(argument: Any) -> Any:
        if not isinstance(argument, Node):
            return argument
        while value_of(argument).ndim < len(order):
            argument = insert(node, aten.unsqueeze.default, argument, 0)
        return insert(node, aten.permute.default, argument, order)

    op: Any = node.target
    value, operands = value_of(node).permute(order), tuple(map(permuted, node.args))
    twin = insert_typed(node, value, op, operands, dict(node.kwargs))
    back = [order.index(dim) for dim in sorted(order)]
    replace_results(node, insert(node, aten.permute.default, twin, back))
    return twin


def plan(
    op: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[Tensor, list[Call]]:
    """The result as a meta tensor, and the calls that fill it."""
    if op is _PICK:
        x, (*_, ids) = arguments
        out = x.new_empty((*x.shape[:-2], len(ids), x.shape[-1]))
        return out, [Call("embedding", out, [x, ids[:, None]], [True])]
    if op is _CLEAR:
        x, mask, _ = arguments
        out = x.new_empty(x.shape)
        return out, [copy_rows(out, x, mask)]
    if op is _WRITE:
        cache, _, slots, new = arguments
        return cache, [Call("write_slots", new, [cache, slots])]
    if op is _JOIN:
        return _plan_join(*arguments, **keywords)
    kind, tensors, constants = pointwise.operation_of(op, arguments, keywords)
    if kind in ACTIVATIONS:
        kind, constants = "activation", (ACTIVATIONS.index(kind),)
    dtype = keywords.get("dtype") or reduce(torch.promote_types, (x.dtype for x in tensors))
    shape = _broadcast([tensor.shape for tensor in tensors])
    out = torch.empty(shape, dtype=dtype, device="meta")
    if not tensors[0].is_floating_point():
        if reason := why_unreadable(tensors[0], INDEX, "meta"):
            raise ArgumentError(f"a cast cannot take these inputs: {reason}")
        return out, [Call("cast_integers", out, tensors)]
    operands = [tensor.expand(shape) for tensor in tensors]
    return out, [Call("pointwise", out, operands, [POINTWISE.index(kind), *constants])]


def _broadcast(shapes: list[torch.Size]) -> torch.Size:
    return shapes[0] if shapes[0] == shapes[-1] else torch.broadcast_shapes(*shapes)


def _plan_join(parts: Sequence[Tensor], dim: int = 0) -> tuple[Tensor, list[Call]]:
    shape, sizes = [*parts[0].shape], [part.shape[dim] for part in parts]
    shape[dim] = sum(sizes)
    out, copy = parts[0].new_empty(shape), [POINTWISE.index("cast")]
    pairs = zip(out.split(sizes, dim), parts, strict=True)
    return out, [Call("pointwise", place, [part], copy) for place, part in pairs]
