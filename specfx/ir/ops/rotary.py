"""Rotary position embeddings."""

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from specfx.ir.ops.definition import MISFIT, OpDef, define, like_x

_ROWS = ("x", "cos", "sin")


def _rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the first `cos.shape[-1]` features, pairing one half with the other."""
    width = cos.shape[-1]
    turned, kept = x[..., :width], x[..., width:]
    first, second = turned[..., : width // 2], turned[..., width // 2 :]
    turned = turned * cos + torch.cat((-second, first), dim=-1) * sin
    return torch.cat((turned, kept), dim=-1).contiguous()


def _check_rope(x: Tensor, cos: Tensor, sin: Tensor) -> str | None:
    width = cos.shape[-1]
    faults = width % 2 == 1, width > x.shape[-1], width != sin.shape[-1]
    return MISFIT if any(map(statically_known_true, faults)) else None


rope = define(OpDef(_rope, like_x, _check_rope, rows=_ROWS, counts_tokens=False, needs_whole=False))
