"""The launchers as opaque ops, which Inductor and CUDA graphs take like any other.

Being opaque, they choose tiles and splits by the sizes of each call, and add no guard.
"""

from collections.abc import Sequence
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from specfx.ir import ops
from specfx.ir.comm import collectives
from specfx.ir.ops.samplers import LOGITS_DTYPES
from specfx.ir.packing import Packed, Rows
from specfx.lowering.base import Kernel
from specfx.lowering.memory import require_memory
from specfx.lowering.triton import (
    acceptance,
    attention,
    experts,
    formats,
    indexer,
    limits,
    linear,
    norm,
    overlap,
    recurrent,
    rope,
    routing,
    rows,
    sampling,
    tokens,
)

SPLIT_DTYPES = (*LOGITS_DTYPES, torch.int64, torch.int32, torch.uint8, torch.bool)


def _guarded(launcher: ops.Op) -> ops.Op:
    @wraps(launcher)
    def run(*given: Any, **named: Any) -> Any:
        tensors = [x for x in tree_leaves((*given, *named.values())) if isinstance(x, Tensor)]
        require_memory(tensors)
        if tensors[0].is_cuda and tensors[0].device.index != torch.cuda.current_device():
            with torch.cuda.device(tensors[0].device):  # Triton launches on the current one
                return launcher(*given, **named)
        return launcher(*given, **named)

    return run


def _twin(op: Any, launcher: ops.Op, *limit: ops.Op) -> tuple[Any, Kernel]:
    """The launcher takes the op's operands by name."""
    name = op.overloadpacket.__name__ + "_triton"
    return op, Kernel(ops.twin_of(op, name, _guarded(launcher)), *limit)


def _fake_linears(x: Tensor, weights: list[Tensor], _: Any) -> list[Tensor]:
    return [ops.linear(x, weight, None) for weight in weights]


def _linears(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> list[Tensor]:
    return linear.linears(x, weights, biases)


linears = ops.register(_guarded(_linears), _fake_linears, suffix="_triton")
_FURTHER = "Tensor? cos=None", "Tensor? sin=None", "int[] prompts=[]"
rotary_attention = ops.twin_of(
    ops.cached_attention, "rotary_attention_triton", _guarded(attention.attention), *_FURTHER
)
_layer_norm = partial(norm.normalise, centres=True)

KERNELS: dict[Any, Kernel] = dict(
    [
        _twin(ops.linear, linear.linear),
        _twin(ops.gated_mlp, linear.gated_mlp),
        _twin(ops.rms_norm, norm.normalise, limits.row),
        _twin(ops.add_rms_norm, norm.normalise, limits.row),
        _twin(ops.layer_norm, _layer_norm, limits.row),
        _twin(ops.add_layer_norm, _layer_norm, limits.row),
        _twin(ops.rope, rope.rope, limits.row),
        _twin(ops.interleaved_rope, rope.rope, limits.row),
        _twin(ops.activation, rows.activation),
        _twin(ops.scale, rows.scale),
        _twin(ops.soft_cap, rows.soft_cap),
        _twin(ops.embedding, rows.embedding),
        _twin(ops.widen, formats.widen, limits.packed),
        _twin(ops.widen_rows, formats.widen_rows, limits.rows),
        (ops.cached_attention, Kernel(rotary_attention, limits.attention)),
        _twin(ops.block_attention, attention.attention, limits.attention),
        _twin(
            ops.latent_attention,
            ops.with_values(attention.attention),
            ops.with_values(limits.attention),
        ),
        _twin(ops.top_keys, indexer.top_keys, limits.indexer),
        _twin(ops.head_linear, ops.DEFINITIONS[ops.head_linear].reference),  # the vendor's BLAS
        _twin(ops.short_conv, recurrent.short_conv),
        _twin(ops.delta_rule, recurrent.recurrence, limits.recurrence),
        _twin(ops.selective_scan, recurrent.recurrence, limits.recurrence),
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


def _packed_twin(op: Any, launcher: ops.Op) -> tuple[Any, ops.Op]:
    """It takes the codes of packed weights, and at the end the rest of what widens each.

    That is a format and a number of features, or for codes of int8 two factors.
    """

    def taking_codes(function: ops.Op, packed: ops.Op, rows: ops.Op) -> ops.Op:
        def run(formats: Any, features: Any, factors: Any, dtype: Any, **given: Any) -> Any:
            packings, parts = zip(formats, features, strict=True), iter(factors)

            def operand(codes: Tensor) -> Any:
                if codes.dtype == torch.int8:
                    return rows(codes, next(parts), next(parts), dtype)
                return (
                    packed(codes, *next(packings), dtype) if codes.dtype == torch.uint8 else codes
                )

            return function(**tree_map_only(Tensor, operand, given))

        return run

    name = op.overloadpacket.__name__.removesuffix("_triton") + "_packed_triton"
    further = "str[] formats", "int[] features", "Tensor?[] factors", "ScalarType dtype"
    function = _guarded(taking_codes(launcher, Packed, Rows))
    fake = taking_codes(op, ops.widen, ops.widen_rows)
    return op, ops.twin_of(op, name, function, *further, fake=fake)


ON_PACKED: dict[Any, ops.Op] = dict(
    [
        _packed_twin(ops.linear, linear.linear),
        _packed_twin(linears, linear.linears),
        _packed_twin(ops.gated_mlp, linear.gated_mlp),
        _packed_twin(ops.embedding, rows.embedding),
        _packed_twin(ops.moe_experts, experts.moe_experts),
    ]
)
