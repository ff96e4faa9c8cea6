"""Copies that would stand between two ops: dropout's in eval mode, and an in-place sum's."""

from torch.fx import Node

from specfx.ir import ops
from specfx.ir.comm import collectives
from specfx.ir.graph import aten, value_of
from specfx.ir.shapes import is_contiguous, same_shape

# These read their operand and return new memory, so nobody can tell the original from a copy.
_READERS = (aten.add.Tensor, aten.mul.Tensor, aten.native_layer_norm.default, ops.linear)


def needless_copy(node: Node) -> Node | None:
    if node.target is not aten.clone.default or any(u.target not in _READERS for u in node.users):
        return None
    (source,) = node.all_input_nodes
    return source if is_contiguous(source) and is_contiguous(node) else None


def copy_after_collective(node: Node) -> Node | None:
    """`dist.all_reduce(x)` is traced as a new sum that is then copied over `x`."""
    if node.target is not aten.copy.default:
        return None
    result = node.all_input_nodes[-1]
    copy, original = value_of((node, result))
    is_alike = copy.dtype == original.dtype and same_shape(copy.shape, original.shape)
    is_fresh = result.target is collectives.wait and len(result.users) == 1
    return (
        result if is_alike and is_fresh and is_contiguous(node) and is_contiguous(result) else None
    )
