"""The copy that dropout leaves in eval mode, which would stand between two ops."""

from torch.fx import Node

from specfx.ir import ops
from specfx.ir.graph import aten
from specfx.passes.shapes import is_contiguous

# These read their operand and return new memory, so nobody can tell the original from a copy.
_READERS = (aten.add.Tensor, aten.mul.Tensor, aten.native_layer_norm.default, ops.linear)


def needless_copy(node: Node) -> Node | None:
    if node.target is not aten.clone.default or any(u.target not in _READERS for u in node.users):
        return None
    (source,) = node.all_input_nodes
    return source if is_contiguous(source) and is_contiguous(node) else None
