"""Rotary position embeddings."""

from typing import Any

import torch
from torch import Tensor

from specfx.ir.ops.definition import OpDef, accumulation_dtype, define, like_x, misfit_if

_ROWS = ("x", "cos", "sin")


def _rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the first `cos.shape[-1]` features, pairing one half with the other."""
    width = cos.shape[-1]
    turned, kept = x[..., :width], x[..., width:]
    first, second = turned[..., : width // 2], turned[..., width // 2 :]
    turned = turned * cos + torch.cat((-second, first), dim=-1) * sin
    return torch.cat((turned, kept), dim=-1).contiguous()


def _interleaved_rope(x: Tensor, cos: Tensor, sin: Tensor, width: int, widens: bool) -> Tensor:
    """Rotate the first `width` features, pairing each even one with the next.

    There is an angle for each of those features, or for each pair. With `widens`, the products
    are not rounded to `x.dtype` before they are added.
    """
    turned = x[..., :width].to(accumulation_dtype(x.dtype) if widens else x.dtype)
    cos, sin = (each.repeat_interleave(width // each.shape[-1], -1) for each in (cos, sin))
    partners = torch.stack((-turned[..., 1::2], turned[..., ::2]), dim=-1).flatten(-2)
    turned = turned * cos + partners * sin
    return torch.cat((turned.to(x.dtype), x[..., width:]), dim=-1).contiguous()


def _check(x: Tensor, cos: Tensor, sin: Tensor, **rest: Any) -> str | None:
    angles = cos.shape[-1]
    width = rest.get("width", angles)
    faults = [width % 2 == 1, width > x.shape[-1], angles != sin.shape[-1]]
    return misfit_if(*faults, (angles != width) & (2 * angles != width))


rope, interleaved_rope = (
    define(OpDef(each, like_x, _check, rows=_ROWS, counts_tokens=False, needs_whole=False))
    for each in (_rope, _interleaved_rope)
)
