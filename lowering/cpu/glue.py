"""Small ATen ops between two kernels, which would cut a segment in two at every layer."""

import operator
from collections.abc import Mapping, Sequence, Set
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from specfx.ir.graph import aten, is_plain_view, is_row_major, reachable, static_int, value_of
from specfx.ir.ops.definition import DTYPES, INDEX, why_unreadable
from specfx.lowering.cpu.abi import MAX_DIMS, POINTWISE, Call

KINDS: dict[Any, str] = {
    aten._to_copy.default: "cast",
    aten.add.Tensor: "add",
    aten.mul.Tensor: "mul",
    aten.sigmoid.default: "sigmoid",
    aten.index.Tensor: "pick",
}


def between(kernels: Set[Node], device: str) -> set[Node]:
    """The nodes that a kernel can run, on a path of such from one of `kernels` to another."""

    def joins(node: Node) -> bool:
        return node.target is operator.getitem or is_plain_view(node) or _fits(node, device)

    reached = set(reachable(kernels, lambda node: filter(joins, node.users)))
    leading = reachable(kernels, lambda node: reached.intersection(node.all_input_nodes))
    return {node for node in leading if node.target in KINDS}


def _fits(node: Node, device: str) -> bool:
    """A cast, or arithmetic on tensors of one dtype, or a product with a constant."""
    if node.target not in KINDS:
        return False
    if KINDS[node.target] == "pick":
        return _picks_rows(node, device)
    result, operands = value_of(node), value_of(node.all_input_nodes)
    is_cast = KINDS[node.target] == "cast"
    return (
        (is_cast or not node.kwargs)
        and all(_is_plain(value, device) for value in (result, *operands))
        and all(value.ndim == result.ndim for value in operands)
        and (is_cast or all(value.dtype == result.dtype for value in operands))
        and isinstance(node.args[0], Node)
        and (isinstance(node.args[-1], Node) or KINDS[node.target] == "mul")
        and is_row_major(result)
    )


def _picks_rows(node: Node, device: str) -> bool:
    """`x[:, ids]` of one sequence, as a model takes the tokens whose logits are wanted."""
    x, (*whole, ids) = value_of(node.args)
    return (
        _is_plain(x, device)
        and len(whole) == x.ndim - 2
        and all(index is None and static_int(x.shape[dim]) == 1 for dim, index in enumerate(whole))
        and not why_unreadable(ids, INDEX, device)
        and ids.ndim == 1
        and is_row_major(value_of(node))
    )


def _is_plain(value: Any, device: str) -> bool:
    return (
        isinstance(value, Tensor)
        and not why_unreadable(value, DTYPES, device)
        and value.ndim <= MAX_DIMS
    )


def plan(op: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Tensor, Call]:
    """The result as a meta tensor, and the call that fills it."""
    if KINDS[op] == "pick":
        x, (*_, ids) = arguments
        out = x.new_empty((*x.shape[:-2], len(ids), x.shape[-1]))
        return out, Call("embedding", out, [x, ids[:, None]], [True])
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    constant = next((a for a in arguments if not isinstance(a, Tensor)), 0)
    shape = torch.broadcast_shapes(*(tensor.shape for tensor in tensors))
    out = tensors[0].new_empty(shape, dtype=keywords.get("dtype"))
    operands = [tensor.expand(shape) for tensor in tensors]
    return out, Call("pointwise", out, operands, [POINTWISE.index(KINDS[op]), constant])
