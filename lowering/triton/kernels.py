"""The launchers as opaque ops, which Inductor and CUDA graphs take like any other.

Being opaque, they choose tiles and splits by the sizes of each call, and add no guard.
"""

from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from specfx.ir import ops
from specfx.ir.comm import collectives
from specfx.lowering.memory import require_memory
from specfx.lowering.operands import LOGITS_DTYPES
from specfx.lowering.triton import (
    acceptance,
    attention,
    experts,
    linear,
    norm,
    overlap,
    rope,
    routing,
    sampling,
    tokens,
)

SPLIT_DTYPES = (*LOGITS_DTYPES, torch.int64, torch.int32, torch.uint8, torch.bool)


def _define(launcher: ops.Op, fake: ops.Op, mutates: tuple[str, ...] = ()) -> Any:
    @wraps(launcher)
    def run(first: Tensor, *rest: Any) -> Any:
        require_memory(x for x in tree_leaves((first, rest)) if isinstance(x, Tensor))
        if first.is_cuda and first.device.index != torch.cuda.current_device():
            with torch.cuda.device(first.device):  # Triton launches on the current one
                return launcher(first, *rest)
        return launcher(first, *rest)

    return ops.define(run, fake, mutates, suffix="_triton")


def _fake_linears(x: Tensor, weights: list[Tensor], _: Any) -> list[Tensor]:
    return [ops.linear(x, weight, None) for weight in weights]


linears = _define(linear.linears, _fake_linears)
rotary_attention = _define(
    attention.rotary_attention,
    lambda *arguments: ops.cached_attention(*arguments[:10]),
    mutates=ops.CACHES,
)

_LAUNCHERS: dict[Any, ops.Op] = {
    ops.linear: linear.linear,
    ops.gated_mlp: linear.gated_mlp,
    ops.rms_norm: norm.rms_norm,
    ops.add_rms_norm: norm.add_rms_norm,
    ops.rope: rope.rope,
    ops.moe_route: routing.moe_route,
    ops.moe_experts: experts.moe_experts,
    ops.filter_logits: sampling.filter_logits,
    ops.sample: sampling.sample,
    ops.accept_drafts: acceptance.accept_drafts,
    collectives.split_tokens: tokens.split_tokens,
    collectives.linear_reduce_scatter: overlap.linear_reduce_scatter,
    collectives.gather_linear: overlap.gather_linear,
    collectives.gather_gated_mlp: overlap.gather_gated_mlp,
}
TWINS: dict[Any, Any] = {
    ops.cached_attention: rotary_attention,
    ops.block_attention: _define(attention.block_attention, ops.block_attention, ops.CACHES),
    **{op: _define(launcher, op) for op, launcher in _LAUNCHERS.items()},
}
