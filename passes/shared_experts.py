"""Let a shared expert's tokens and results travel in its mixture's messages."""

from typing import Any

import torch
from torch.fx import Node

from specfx.ir.comm import collectives
from specfx.ir.editing import insert, insert_typed, replace
from specfx.ir.graph import arguments_of, aten, downstream, is_row_major, static_int, value_of
from specfx.ir.shapes import same_shape
from specfx.passes.locality import before_reshapes


def postpone_readers(node: Node, until: Node) -> bool:
    """Move what depends on `node` behind `until`. False, and no change, if some of it must stay."""
    if not node < until:
        return True
    early = sorted(downstream(node, lambda user: not until < user))[1:]
    if until in early or any(each.is_impure() or collectives.kind_of(each) for each in early):
        return False
    for each in reversed(early):
        until.append(each)
    return True


def join_scatters(layer: Node, scatter: Node, count: Any) -> None:
    """Sum both results in one round. They lie side by side, so each sum keeps its bits."""
    if (other := _scatter_beside(layer, scatter)) is None:
        return
    first, last = sorted((scatter, other))
    if not postpone_readers(first, last):
        return
    width, shared = static_int(value_of(layer).shape[1]), arguments_of(other)["x"]
    assert width is not None
    rows = insert_typed(last, value_of(layer), aten.view.default, (shared, [count, width]))
    both = insert(last, aten.cat.default, [layer, rows], 1)
    shards = value_of(scatter).new_empty((value_of(scatter).shape[0], 2 * width))
    joined = insert_typed(last, shards, collectives.reduce_scatter, (both, *scatter.args[1:]))
    dense = {"memory_format": torch.contiguous_format}
    parts = [insert(last, aten.slice.Tensor, joined, 1, at, at + width) for at in (0, width)]
    parts = [insert_typed(last, value_of(scatter), aten.clone.default, (p,), dense) for p in parts]
    for old, part in zip((scatter, other), parts, strict=True):
        replace(old, part)


def _scatter_beside(layer: Node, scatter: Node) -> Node | None:
    """The reduce-scatter of a dense MLP that reads the very tokens that the experts do."""
    tokens = before_reshapes(arguments_of(layer)["x"])
    local = downstream(tokens, lambda user: user is not layer and not collectives.kind_of(user))
    sums = {user for node in local for user in node.users if user.target is scatter.target}
    if len(sums) != 1 or static_int(value_of(layer).shape[1]) is None:
        return None
    (other,) = sums
    ours, theirs = value_of((scatter, other))
    is_alike = same_shape(ours.shape, theirs.shape) and ours.dtype == theirs.dtype
    is_dense = is_row_major(value_of(other.args[0]))
    return other if is_alike and is_dense and other.args[-1] == scatter.args[-1] else None
