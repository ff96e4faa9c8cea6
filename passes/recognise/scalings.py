"""A constant factor or a soft cap on what a projection or an embedding gives, such as logits."""

from typing import Any

from torch.fx import Node

from specfx.ir import ops
from specfx.ir.editing import insert
from specfx.ir.graph import aten
from specfx.ir.patterns import DIVISIONS, Bindings, Call, Name, number, rule
from specfx.ir.shapes import is_contiguous


def _serves_nothing_else(node: Any) -> bool:
    return getattr(node, "target", None) in (ops.linear, ops.embedding) and len(node.users) == 1


_x, _constant = Name("x", _serves_nothing_else), number("constant")
_quotient = Call(DIVISIONS, _x, _constant).named("quotient")


@rule(Call(aten.tanh.default, _quotient) * _constant)
def soft_cap(node: Node, found: Bindings) -> Node | None:
    operands = found["x"], float(found["constant"])
    return insert(node, ops.soft_cap, *operands) if is_contiguous(node) else None


@rule(_x * _constant | _quotient)
def scale(node: Node, found: Bindings) -> Node | None:
    operands = found["x"], float(found["constant"]), "quotient" in found
    return insert(node, ops.scale, *operands) if is_contiguous(node) else None
