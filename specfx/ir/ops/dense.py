"""The ops that read a matrix: linear layers, a gated MLP's hidden layer, and an embedding."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from specfx.ir.ops.definition import INDEX, MISFIT, OpDef, define, misfit, misfit_if
from specfx.ir.ops.elementwise import ACTIVATIONS, check_activation


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias).contiguous()


def _fake_linear(x: Tensor, weight: Tensor, **_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def _check_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    features = weight.shape[0]
    return MISFIT if misfit(weight, features, x.shape[-1]) or misfit(bias, features) else None


linear = define(OpDef(_linear, _fake_linear, _check_linear, rows=("x",), weights=("weight",)))


def _head_linear(x: Tensor, weight: Tensor) -> Tensor:
    """A layer for each head: x is [tokens, heads, inputs], and weight [heads, outputs, inputs]."""
    return torch.bmm(x.transpose(0, 1), weight.mT).transpose(0, 1).contiguous()


def _check_head_linear(x: Tensor, weight: Tensor) -> str | None:
    is_misfit = x.ndim != 3 or misfit(weight, x.shape[1], weight.shape[1], x.shape[2])
    return MISFIT if is_misfit else None


head_linear = define(
    OpDef(
        _head_linear,
        lambda x, weight: x.new_empty((*x.shape[:-1], weight.shape[1])),
        _check_head_linear,
    )
)


def _gated_mlp(
    x: Tensor,
    gate_weight: Tensor,
    gate_bias: Tensor | None,
    up_weight: Tensor,
    up_bias: Tensor | None,
    activation: str,
) -> Tensor:
    """The hidden layer of a gated MLP. Its down projection is an ordinary `linear`."""
    gate = ACTIVATIONS[activation](_linear(x, gate_weight, gate_bias))
    return gate * _linear(x, up_weight, up_bias)


def _check_gated_mlp(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor, activation: str, **biases: Tensor | None
) -> str | None:
    faults = [bool(_check_linear(x, gate_weight, bias)) for bias in biases.values()]
    return check_activation(activation) or misfit_if(*faults, misfit(up_weight, *gate_weight.shape))


gated_mlp = define(
    OpDef(
        _gated_mlp,
        lambda x, gate_weight, **_: _fake_linear(x, gate_weight),
        _check_gated_mlp,
        rows=("x",),
        weights=("gate_weight", "up_weight"),
    )
)


def _embedding(weight: Tensor, ids: Tensor) -> Tensor:
    """The rows of `weight` that `ids` names."""
    return F.embedding(ids, weight).contiguous()


embedding = define(
    OpDef(
        _embedding,
        lambda weight, ids: weight.new_empty((*ids.shape, weight.shape[1])),
        lambda weight, ids: None if weight.ndim == 2 else MISFIT,
        {"ids": INDEX},
        rows=("ids",),
        across=(),
        takes_any_rows=False,
    )
)
