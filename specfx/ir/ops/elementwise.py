"""Ops that treat each element by itself: activations, scalings and soft caps."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from specfx.ir.ops.definition import OpDef, define, like_x

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}


_elementwise = partial(OpDef, fake=like_x, rows=("x",), across=(), counts_tokens=False)


def _activation(x: Tensor, function: str, is_spelled_out: bool) -> Tensor:
    """One of `ACTIVATIONS`. A model that spells out "gelu_tanh" rounds after each of its steps.

    The reference then does so too, and a kernel may round only once.
    """
    if not is_spelled_out:
        return ACTIVATIONS[function](x).contiguous()
    inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))
    return (0.5 * x * (1.0 + inner.tanh())).contiguous()


def check_activation(function: str, **_: Any) -> str | None:
    return None if function in ACTIVATIONS else f"no {function}"


def _scale(x: Tensor, factor: float, divides: bool) -> Tensor:
    return (x / factor if divides else x * factor).contiguous()


def _soft_cap(x: Tensor, cap: float) -> Tensor:
    """Squeeze `x` into the range from -cap to cap."""
    return (torch.tanh(x / cap) * cap).contiguous()


activation = define(_elementwise(_activation, check=check_activation))
scale = define(_elementwise(_scale, needs_whole=False))
soft_cap = define(_elementwise(_soft_cap))
