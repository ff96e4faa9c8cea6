"""Rotary position embedding that pairs halves, over all of a head's features or its first ones."""

from torch.fx import Node

from specfx.ir import ops
from specfx.ir.editing import insert_in_order
from specfx.ir.graph import aten, value_of
from specfx.ir.patterns import Bindings, Call, Name, tensor
from specfx.ir.shapes import Features, features_of, is_last_dim, row_order, same_shape, width_of

_negated = Call(aten.neg.default, tensor("second"))
TELLTALE = Call(aten.cat.default, [_negated, tensor("first")], Name("dim"))
REQUIREMENTS = (
    "the op is x * cos + cat(-x2, x1) * sin, for the two halves of a last dimension "
    "of fixed size, all in one dtype"
)

_whole = tensor("turned") * tensor("cos") + TELLTALE.named("swapped") * tensor("sin")
_ROPE = Call(aten.cat.default, [_whole.named("rotated"), tensor("kept")], Name("join")) | _whole


def rope(node: Node) -> Node | None:
    for found in _ROPE.matches(node):
        x = _rotated_tensor(node, found)
        if x is not None and (order := row_order(node)) is not None:
            return insert_in_order(node, order, ops.rope, x, found["cos"], found["sin"])
    return None


def _rotated_tensor(node: Node, found: Bindings) -> Node | None:
    turned: Node = found["turned"]
    width, result = width_of(turned), value_of(node)
    if not (
        width
        and width % 2 == 0
        and result.dtype.is_floating_point
        and is_last_dim(found["dim"], found["swapped"])
        and features_of(found["first"]) == Features(turned, 0, width // 2)
        and features_of(found["second"]) == Features(turned, width // 2, width)
        and width_of(found["cos"]) == width_of(found["sin"]) == width
        and all(value_of(found[name]).dtype == result.dtype for name in ("turned", "cos", "sin"))
        and same_shape(value_of(found.get("rotated", node)).shape, value_of(turned).shape)
    ):
        return None
    if "kept" not in found:
        return turned
    kept = features_of(found["kept"])
    if (
        kept is not None
        and is_last_dim(found["join"], node)
        and (kept.start, kept.stop) == (width, width_of(kept.base))
        and (turned is kept.base or features_of(turned) == Features(kept.base, 0, width))
    ):
        return kept.base
    return None
