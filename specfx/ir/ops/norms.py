"""Norms over the last dimension, alone and after a residual add."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from specfx.ir.ops.definition import MISFIT, OpDef, accumulation_dtype, define, like_x, misfit


def _check(x: Tensor, **rest: Any) -> str | None:
    vectors = (misfit(rest.get(name), x.shape[-1]) for name in ("weight", "bias"))
    return MISFIT if misfit(rest.get("residual"), *x.shape) or any(vectors) else None


def _with_sum(x: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    return like_x(x), like_x(x)


def _rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, weight_offset: float, round_first: bool
) -> Tensor:
    """Normalise the last dimension and scale it by `weight + weight_offset`.

    Models differ in whether they round to `x.dtype` before they scale, or only after.
    """
    wide = x.to(accumulation_dtype(x.dtype))
    normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
    if round_first:
        normed = normed.to(x.dtype)
    if weight is not None:
        normed = normed * (weight.to(normed.dtype) + weight_offset)
    return normed.to(x.dtype).contiguous()


def _add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    weight_offset: float,
    round_first: bool,
) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual`, and that sum."""
    total = (x + residual).contiguous()
    return _rms_norm(total, weight, eps, weight_offset, round_first), total


def _layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """Give the last dimension a mean of 0 and a variance of 1, then scale and shift it."""
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps).contiguous()


def _add_layer_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual`, and that sum."""
    total = (x + residual).contiguous()
    return _layer_norm(total, weight, bias, eps), total


rms_norm = define(OpDef(_rms_norm, like_x, _check, rows=("x",)))
add_rms_norm = define(OpDef(_add_rms_norm, _with_sum, _check, rows=("x", "residual")))
layer_norm = define(OpDef(_layer_norm, like_x, _check, rows=("x",)))
add_layer_norm = define(OpDef(_add_layer_norm, _with_sum, _check, rows=("x", "residual")))
