"""The elementwise ATen ops that a lowering's own kernels can compute, each as one operation."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from specfx.ir.graph import aten, value_of
from specfx.ir.ops.definition import DTYPES, why_unreadable


class Operation(NamedTuple):
    """It computes in float32. A constant stands in for a missing second tensor."""

    kind: str
    tensors: tuple[Any, ...]
    constants: tuple[float, ...] = ()


def _unary(kind: str) -> Callable[..., Operation]:
    return lambda x, **_: Operation(kind, (x,))


def _binary(kind: str) -> Callable[..., Operation | None]:
    def operation(x: Any, other: Any, alpha: float = 1) -> Operation | None:
        if alpha != 1:
            return None
        is_constant = isinstance(other, int | float)
        return Operation(kind, (x,), (other,)) if is_constant else Operation(kind, (x, other))

    return operation


def _clamp(x: Any, min: Any = None, max: Any = None) -> Operation:
    return Operation("clamp", (x,), (-inf if min is None else min, inf if max is None else max))


def _softplus(x: Any, beta: float = 1, threshold: float = 20) -> Operation | None:
    return Operation("softplus", (x,)) if beta == 1 and threshold >= 20 else None


# Each takes the op's arguments, and gives None where no operation stands for them.
OPS: dict[Any, Callable[..., Operation | None]] = {
    **dict.fromkeys((aten._to_copy.default, aten.clone.default), _unary("cast")),
    **{getattr(aten, kind).Tensor: _binary(kind) for kind in ("add", "sub", "mul", "div")},
    **{
        getattr(aten, kind).default: _unary(kind)
        for kind in ("neg", "exp", "sigmoid", "tanh", "silu", "relu", "cos", "sin")
    },
    aten.gelu.default: lambda x, approximate="none": Operation(
        "gelu" if approximate == "none" else "gelu_tanh", (x,)
    ),
    aten.pow.Tensor_Scalar: lambda x, power: Operation("square", (x,)) if power == 2 else None,
    aten.clamp.default: _clamp,
    aten.softplus.default: _softplus,
}


def operation_of(op: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Operation:
    """Of a call that `fits`."""
    operation = OPS[op](*arguments, **keywords)
    assert operation is not None
    return operation


def are_readable(values: Iterable[Any], device: str) -> bool:
    return all(isinstance(x, Tensor) and not why_unreadable(x, DTYPES, device) for x in values)


def fits(node: Node, device: str) -> bool:
    """Whether an operation gives what the node gives, but for the last bit of a function."""
    if node.target not in OPS or not (operation := OPS[node.target](*node.args, **node.kwargs)):
        return False
    result, (kind, tensors, constants) = value_of(node), operation
    return (
        are_readable([result, *value_of(tensors)], device)
        and all(isinstance(each, int | float) for each in constants)
        # ATen rounds these to the result's dtype on some devices, and not on others.
        and (kind not in ("add", "sub") or all(_is_exact(c, result.dtype) for c in constants))
    )


def _is_exact(constant: float, dtype: torch.dtype) -> bool:
    """Both kinds of 16-bit float hold every sixteenth up to 16."""
    return dtype == torch.float32 or (abs(constant) <= 16 and constant * 16 % 1 == 0)
