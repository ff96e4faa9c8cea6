"""A constant factor or a soft cap on what a projection or an embedding gives, such as logits."""

from typing import Any

from torch.fx import Node

from specfx.ir import ops
from specfx.ir.editing import insert
from specfx.ir.graph import aten
from specfx.ir.patterns import Call, Name, number
from specfx.ir.shapes import is_contiguous


def _serves_nothing_else(node: Any) -> bool:
    return getattr(node, "target", None) in (ops.linear, ops.embedding) and len(node.users) == 1


_x, _constant = Name("x", _serves_nothing_else), number("constant")
_quotient = Call((aten.div.Tensor, aten.div.Scalar), _x, _constant).named("quotient")
_SOFT_CAP = Call(aten.tanh.default, _quotient) * _constant
_SCALE = _x * _constant | _quotient


def soft_cap(node: Node) -> Node | None:
    for found in _SOFT_CAP.matches(node):
        if is_contiguous(node):
            return insert(node, ops.soft_cap, found["x"], float(found["constant"]))
    return None


def scale(node: Node) -> Node | None:
    for found in _SCALE.matches(node):
        if is_contiguous(node):
            return insert(
                node, ops.scale, found["x"], float(found["constant"]), "quotient" in found
            )
    return None
