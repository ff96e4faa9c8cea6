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
from specfx.ir.ops.samplers import LOGITS_DTYPES
from specfx.lowering.base import Kernel
from specfx.lowering.memory import require_memory
from specfx.lowering.triton import (
    acceptance,
    attention,
    experts,
    limits,
    linear,
    norm,
    overlap,
    rope,
    routing,
    rows,
    sampling,
    tokens,
)

SPLIT_DTYPES = (*LOGITS_DTYPES, torch.int64, torch.int32, torch.uint8, torch.bool)


def _opaque(launcher: ops.Op, fake: ops.Op, mutates: tuple[str, ...] = ()) -> Any:
    @wraps(launcher)
    def run(first: Tensor, *rest: Any) -> Any:
        require_memory(x for x in tree_leaves((first, rest)) if isinstance(x, Tensor))
        if first.is_cuda and first.device.index != torch.cuda.current_device():
            with torch.cuda.device(first.device):  # Triton launches on the current one
                return launcher(first, *rest)
        return launcher(first, *rest)

    return ops.register(run, fake, mutates, suffix="_triton")


def _fake_linears(x: Tensor, weights: list[Tensor], _: Any) -> list[Tensor]:
    return [ops.linear(x, weight, None) for weight in weights]


linears = _opaque(linear.linears, _fake_linears)
rotary_attention = _opaque(
    attention.rotary_attention,
    lambda *arguments: ops.cached_attention(*arguments[:10]),
    mutates=ops.CACHES,
)


def _twin(op: Any, launcher: ops.Op, *limit: ops.Op) -> tuple[Any, Kernel]:
    mutates = ops.DEFINITIONS[op].mutates if op in ops.DEFINITIONS else ()
    return op, Kernel(_opaque(launcher, op, mutates), *limit)


KERNELS: dict[Any, Kernel] = dict(
    [
        _twin(ops.linear, linear.linear),
        _twin(ops.gated_mlp, linear.gated_mlp),
        _twin(ops.rms_norm, norm.rms_norm, limits.row),
        _twin(ops.add_rms_norm, norm.add_rms_norm, limits.row),
        _twin(ops.layer_norm, norm.layer_norm, limits.row),
        _twin(ops.add_layer_norm, norm.add_layer_norm, limits.row),
        _twin(ops.rope, rope.rope, limits.row),
        _twin(ops.interleaved_rope, rope.interleaved_rope, limits.row),
        _twin(ops.activation, rows.activation),
        _twin(ops.scale, rows.scale),
        _twin(ops.soft_cap, rows.soft_cap),
        _twin(ops.embedding, rows.embedding),
        (ops.cached_attention, Kernel(rotary_attention, limits.attention)),
        _twin(ops.block_attention, attention.block_attention, limits.attention),
        _twin(ops.moe_route, routing.moe_route, limits.route),
        _twin(ops.moe_experts, experts.moe_experts, limits.experts),
        _twin(ops.filter_logits, sampling.filter_logits),
        _twin(ops.sample, sampling.sample),
        _twin(ops.accept_drafts, acceptance.accept_drafts),
        _twin(collectives.split_tokens, tokens.split_tokens),
        _twin(collectives.linear_reduce_scatter, overlap.linear_reduce_scatter),
        _twin(collectives.gather_linear, overlap.gather_linear),
        _twin(collectives.gather_gated_mlp, overlap.gather_gated_mlp),
    ]
)
