"""Copies and views that would stand between two ops, such as dropout's in eval mode."""

from torch.fx import Node

from specfx.ir import ops
from specfx.ir.comm import collectives
from specfx.ir.graph import aten
from specfx.ir.patterns import Bindings, Call, Name, rule, tensor
from specfx.ir.shapes import is_contiguous, same_type

# These read their operand and return new memory, so nobody can tell the original from a copy.
_READERS = (aten.add.Tensor, aten.mul.Tensor, aten.native_layer_norm.default, ops.linear)


@rule(Call(aten.clone.default, tensor("source"), Name("_format")))
def needless_copy(node: Node, found: Bindings) -> Node | None:
    source: Node = found["source"]
    is_only_read = all(user.target in _READERS for user in node.users)
    return source if is_only_read and is_contiguous(source) and is_contiguous(node) else None


@rule(Call(aten.copy.default, tensor("_overwritten"), tensor("result"), Name("_non_blocking")))
def copy_after_collective(node: Node, found: Bindings) -> Node | None:
    """`dist.all_reduce(x)` is traced as a new sum that is then copied over `x`."""
    result: Node = found["result"]
    is_fresh = result.target is collectives.wait and len(result.users) == 1
    is_alike = is_fresh and same_type(node, result) and is_contiguous(node)
    return result if is_alike and is_contiguous(result) else None


@rule(Call(aten.transpose.int, Call(aten.transpose.int, tensor("source"), -2, -1), -2, -1))
def transposed_twice(node: Node, found: Bindings) -> Node | None:
    """A packed weight that its model wants transposed, and that a kernel wants as it is stored."""
    source: Node = found["source"]
    return source if all(user.target in ops.DEFINITIONS for user in node.users) else None
