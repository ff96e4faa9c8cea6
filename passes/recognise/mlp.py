"""An MLP's hidden layer: gated, by two projections or the halves of a merged one, or ungated."""

import math

import torch
from torch.fx import Node

from specfx.ir import ops
from specfx.ir.editing import insert
from specfx.ir.formats import PANEL
from specfx.ir.graph import arguments_of, aten, downstream, operands_of, value_of
from specfx.ir.patterns import Bindings, Call, Name, rule, tensor
from specfx.ir.shapes import features_of, is_contiguous, same_shape

_gate, _up = tensor("gate"), tensor("up")
_cubic = _gate + 0.044715 * Call(aten.pow.Tensor_Scalar, _gate, 3)
_spelled_out = 0.5 * _gate * (1.0 + Call(aten.tanh.default, math.sqrt(2 / math.pi) * _cubic))

ACTIVATED = (
    Call(aten.silu.default, _gate).named("silu")
    | Call(aten.gelu.default, _gate).named("gelu")
    | (Call(aten.gelu.default, _gate, "tanh") | _spelled_out.named("spelled_out")).named(
        "gelu_tanh"
    )
    | Call(aten.relu.default, _gate).named("relu")
    | Call(aten.pow.Tensor_Scalar, Call(aten.relu.default, _gate), 2).named("relu2")
)
GATED = (ACTIVATED | (_gate * Call(aten.sigmoid.default, _gate)).named("silu")) * _up

TELLTALE = Call((aten.silu.default, aten.gelu.default), _gate) * Name(
    "up", lambda up: getattr(up, "target", None) is ops.linear
)
REQUIREMENTS = "the op needs two projections of one input, whose results nothing else uses"


def activation_in(found: Bindings) -> str:
    return next(name for name in ops.ACTIVATIONS if name in found)


@rule(GATED)
def gated_mlp(node: Node, found: Bindings) -> Node | None:
    gate, up = _projection(found["gate"]), _projection(found["up"])
    if not (
        all(each.target is ops.linear and feeds_only(each, node) for each in (gate, up))
        and _same_value(*(arguments_of(each)["x"] for each in (gate, up)))
        and same_shape(value_of(found["gate"]).shape, value_of(found["up"]).shape)
        and is_contiguous(node)
    ):
        return None
    layers = *_weight_and_bias(found["gate"], node), *_weight_and_bias(found["up"], node)
    return insert(node, ops.gated_mlp, arguments_of(gate)["x"], *layers, activation_in(found))


@rule(ACTIVATED)
def activation(node: Node, found: Bindings) -> Node | None:
    """Only between two projections. Elsewhere a kernel would save no launch and join no segment."""
    x, is_hidden = found["gate"], ops.linear in (user.target for user in node.users)
    if is_hidden and x.target is ops.linear and is_contiguous(node):
        return insert(node, ops.activation, x, activation_in(found), "spelled_out" in found)
    return None


_logarithm = Call(aten.log.default, 1.0 + Call(aten.exp.default, _gate))


@rule(Call(aten.where.self, Call(aten.gt.Scalar, _gate, 20), _gate, _logarithm))
def softplus(node: Node, found: Bindings) -> Node | None:
    """As Kimi's gates spell it out."""
    is_alike = value_of(found["gate"]).dtype == torch.float32 and is_contiguous(found["gate"])
    return insert(node, aten.softplus.default, found["gate"]) if is_alike else None


def _same_value(left: Node, right: Node) -> bool:
    """Autocast gives each projection its own cast of the input."""
    casts = left.target is right.target is aten._to_copy.default
    return left is right or (casts and (left.args, left.kwargs) == (right.args, right.kwargs))


def _projection(node: Node) -> Node:
    """The value itself, or the merged one that it is some features of."""
    return part.base if (part := features_of(node)) else node


def _weight_and_bias(projected: Node, user: Node) -> list[Node | None]:
    """A part of a merged projection takes views of them, never copies."""
    wholes = operands_of(_projection(projected), ("weight", "bias"))
    if (part := features_of(projected)) is None:
        return wholes
    return [each and _rows_of(each, part.start, part.stop, user) for each in wholes]


def _rows_of(whole: Node, start: int, stop: int, user: Node) -> Node:
    """A packed weight stays packed, if the rows start with a panel."""
    if whole.target is not ops.widen or start % PANEL:
        return insert(user, aten.slice.Tensor, whole, 0, start, stop)
    packed, format, dtype = operands_of(whole, ("packed", "format", "dtype"))
    panels = insert(user, aten.slice.Tensor, packed, 0, start // PANEL, -(-stop // PANEL))
    return insert(user, ops.widen, panels, format, stop - start, dtype)


def feeds_only(node: Node, sink: Node) -> bool:
    """Whether every use of `node` ends in `sink`. If not, fusing would compute it twice."""
    return node is sink or all(use < sink for use in downstream(node, lambda use: use is not sink))
