"""An MLP's hidden layer: gated, by two projections or the halves of a merged one, or ungated."""

import math
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from specfx.ir import ops
from specfx.ir.editing import insert
from specfx.ir.graph import aten, downstream, operands_of, value_of
from specfx.ir.patterns import Call, Name, Pattern, tensor
from specfx.ir.shapes import Features, features_of, is_contiguous, same_shape

_gate, _up = tensor("gate"), tensor("up")
_cubic = _gate + 0.044715 * Call(aten.pow.Tensor_Scalar, _gate, 3)
_spelled_out = 0.5 * _gate * (1.0 + Call(aten.tanh.default, math.sqrt(2 / math.pi) * _cubic))

_ACTIVATIONS: dict[str, Pattern] = {
    "silu": Call(aten.silu.default, _gate),
    "gelu": Call(aten.gelu.default, _gate),
    "gelu_tanh": Call(aten.gelu.default, _gate, "tanh") | _spelled_out.named("spelled_out"),
    "relu": Call(aten.relu.default, _gate),
}
GATED = {name: pattern * _up for name, pattern in _ACTIVATIONS.items()}
GATED["silu"] |= _gate * Call(aten.sigmoid.default, _gate) * _up

TELLTALE = Call((aten.silu.default, aten.gelu.default), _gate) * Name(
    "up", lambda up: getattr(up, "target", None) is ops.linear
)
REQUIREMENTS = "the op needs two projections of one input, whose results nothing else uses"


@dataclass(frozen=True)
class _Projection:
    """A `linear`, or some of its output features."""

    linear: Any
    part: Features | None

    def operands(self, user: Node) -> list[Node | None]:
        """Its weight and bias. A part takes views of them, never copies."""
        weight_and_bias = operands_of(self.linear, ("weight", "bias"))
        if self.part is None:
            return weight_and_bias
        bounds = 0, self.part.start, self.part.stop
        return [
            whole and insert(user, aten.slice.Tensor, whole, *bounds) for whole in weight_and_bias
        ]


def gated_mlp(node: Node) -> Node | None:
    for activation, pattern in GATED.items():
        for found in pattern.matches(node):
            gate, up = _projection(found["gate"]), _projection(found["up"])
            if (
                gate is not None
                and up is not None
                and _same_value(gate.linear.args[0], up.linear.args[0])
                and same_shape(value_of(found["gate"]).shape, value_of(found["up"]).shape)
                and feeds_only(gate.linear, node)
                and feeds_only(up.linear, node)
                and is_contiguous(node)
            ):
                operands = *gate.operands(node), *up.operands(node)
                return insert(node, ops.gated_mlp, gate.linear.args[0], *operands, activation)
    return None


def activation(node: Node) -> Node | None:
    """Only between two projections. Elsewhere a kernel would save no launch and join no segment."""
    for function, pattern in _ACTIVATIONS.items():
        for found in pattern.matches(node):
            is_hidden = ops.linear in (user.target for user in node.users)
            if is_hidden and found["gate"].target is ops.linear and is_contiguous(node):
                return insert(node, ops.activation, found["gate"], function, "spelled_out" in found)
    return None


def _same_value(left: Node, right: Node) -> bool:
    """Autocast gives each projection its own cast of the input."""
    casts = left.target is right.target is aten._to_copy.default
    return left is right or (casts and (left.args, left.kwargs) == (right.args, right.kwargs))


def _projection(node: Node) -> _Projection | None:
    part = features_of(node)
    source = part.base if part else node
    return _Projection(source, part) if source.target is ops.linear else None


def feeds_only(node: Node, sink: Node) -> bool:
    """Whether every use of `node` ends in `sink`. If not, fusing would compute it twice."""
    return node is sink or all(use < sink for use in downstream(node, lambda use: use is not sink))
