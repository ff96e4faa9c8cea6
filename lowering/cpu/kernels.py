"""For each op: what its C++ kernel refuses, and the calls that compute it.

The refusals see fake tensors when a graph is lowered, and meta tensors of the real sizes when a
plan is made. Activations may have any strides.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from specfx.ir import ops
from specfx.ir.graph import static_int
from specfx.ir.sampling import MAX_VOCABULARY
from specfx.lowering.cpu.abi import (
    ACTIVATIONS,
    DTYPES,
    LOGITS_DTYPES,
    MAX_DIMS,
    SCORINGS,
    Call,
    Kernel,
)

_MISFIT = "the operands' shapes do not fit together"
_STRIDED = "weights must be contiguous along their rows, or along their columns"
_INDEX, _REAL = (torch.int64,), (torch.float64,)
_SAMPLING = {0: LOGITS_DTYPES, 1: _REAL, 2: _INDEX, 3: _REAL, 4: _REAL}


def _misfit(operand: Tensor | None, *shape: Any) -> bool:
    return operand is not None and (
        operand.ndim != len(shape)
        or any(statically_known_true(a != b) for a, b in zip(operand.shape, shape, strict=True))
    )


def _is_dense_along(tensor: Tensor, dim: int) -> bool:
    return static_int(tensor.stride(dim)) == 1 or static_int(tensor.size(dim)) in (0, 1)


def _refuse_projections(x: Tensor, *operands: Any) -> str | None:
    weights, biases = operands[0::2], operands[1::2]
    features = weights[0].shape[0]
    if any(_misfit(w, features, x.shape[-1]) for w in weights) or any(
        _misfit(b, features) for b in biases
    ):
        return _MISFIT
    if not any(all(_is_dense_along(weight, dim) for weight in weights) for dim in (0, 1)):
        return _STRIDED
    return None


def _refuse_gated_mlp(x: Tensor, *operands: Any) -> str | None:
    *projections, activation = operands
    return _refuse_projections(x, *projections) if activation in ACTIVATIONS else f"no {activation}"


def _refuse_rms_norm(x: Tensor, weight: Tensor | None, *_: Any) -> str | None:
    return _MISFIT if _misfit(weight, x.shape[-1]) else None


def _refuse_add_rms_norm(x: Tensor, residual: Tensor, *rest: Any) -> str | None:
    return _MISFIT if _misfit(residual, *x.shape) else _refuse_rms_norm(x, *rest)


def _refuse_rope(x: Tensor, cos: Tensor, sin: Tensor) -> str | None:
    width = cos.shape[-1]
    faults = width % 2 == 1, width > x.shape[-1], width != sin.shape[-1]
    return _MISFIT if any(map(statically_known_true, faults)) else None


def _refuse_attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> str | None:
    key_cache, value_cache, starts, positions = rest[:4]
    if any(tensor.ndim != 3 for tensor in (query, key, value, key_cache)):
        return _MISFIT
    (tokens, heads, depth), (cache_heads, slots, _) = query.shape, key_cache.shape
    if (
        _misfit(key, tokens, cache_heads, depth)
        or _misfit(value, tokens, cache_heads, value.shape[-1])
        or _misfit(key_cache, cache_heads, slots, depth)
        or _misfit(value_cache, cache_heads, slots, value.shape[-1])
        or _misfit(starts, tokens)
        or _misfit(positions, tokens)
        or any(statically_known_true(size == 0) for size in (cache_heads, depth))
        or statically_known_true(heads % cache_heads != 0)
    ):
        return _MISFIT
    if not (_is_dense_along(key_cache, -1) and _is_dense_along(value_cache, -1)):
        return "the caches must be contiguous along their features"
    return None


def _refuse_route(logits: Tensor, bias: Tensor | None, *settings: Any) -> str | None:
    scoring, top_k, groups, top_groups, _, _, dtype = settings
    experts = logits.shape[-1]
    if scoring not in SCORINGS or dtype not in DTYPES:
        return f"there is no kernel for {dtype if scoring in SCORINGS else scoring}"
    faults = [top_k < 0, top_k > experts, not 0 < top_groups <= groups]
    if 0 < top_groups < groups:
        faults += experts % groups != 0, experts < 2 * groups
    return _MISFIT if _misfit(bias, experts) or any(map(statically_known_true, faults)) else None


def _refuse_experts(x: Tensor, weights: Tensor, ids: Tensor, *rest: Any) -> str | None:
    gate_up, down, activation = rest[:3]
    if (x.ndim, ids.ndim, down.ndim) != (2, 2, 3):
        return _MISFIT
    (tokens, depth), top_k, (experts, _, hidden) = x.shape, ids.shape[1], down.shape
    if (
        _misfit(ids, tokens, top_k)
        or _misfit(weights, tokens, top_k)
        or _misfit(gate_up, experts, 2 * hidden, depth)
    ):
        return _MISFIT
    if not all(_is_dense_along(w, 1) or _is_dense_along(w, 2) for w in (gate_up, down)):
        return _STRIDED
    return None if activation in ACTIVATIONS else f"no {activation}"


def _refuse_sampling(logits: Tensor, *rest: Any) -> str | None:
    if logits.ndim != 2 or any(_misfit(s, logits.shape[0]) for s in rest if isinstance(s, Tensor)):
        return _MISFIT
    is_empty, is_vast = logits.shape[1] == 0, logits.shape[1] > MAX_VOCABULARY
    fits = not (statically_known_true(is_empty) or statically_known_true(is_vast))
    return None if fits else f"the kernel takes 1 to {MAX_VOCABULARY} tokens"


def _call_gated_mlp(out: Tensor, *operands: Any) -> list[Call]:
    return [Call(Kernel.GATED_MLP, out, operands[:-1], [ACTIVATIONS.index(operands[-1])])]


def _call_rope(out: Tensor, x: Tensor, *angles: Tensor) -> list[Call]:
    return [Call(Kernel.ROPE, out, [x, *(a.expand(*x.shape[:-1], a.shape[-1]) for a in angles)])]


def _call_attention(
    out: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any
) -> list[Call]:
    cache, scalars = rest[:4], rest[4:]
    return [
        Call(Kernel.WRITE_CACHE, key, [value, *cache]),
        Call(Kernel.ATTEND, out, [query, *cache], scalars),
    ]


def _call_route(weights: Tensor, ids: Tensor, logits: Tensor, *rest: Any) -> list[Call]:
    bias, scoring, _, groups, top_groups, norm_eps, scale, _ = rest
    scalars = (
        SCORINGS.index(scoring),
        groups,
        top_groups,
        norm_eps is not None,
        norm_eps or 0,
        scale,
    )
    return [Call(Kernel.ROUTE, weights, [ids, logits, bias], scalars)]


def _call_experts(out: Tensor, x: Tensor, weights: Tensor, ids: Tensor, *rest: Any) -> list[Call]:
    gate_up, down, activation, first, _ = rest
    held, features, width = down.shape
    hidden, results = x.new_empty((ids.numel(), width)), x.new_empty((ids.numel(), features))
    return [
        Call(Kernel.EXPERTS_UP, hidden, [x, ids, gate_up], [first, ACTIVATIONS.index(activation)]),
        Call(Kernel.EXPERTS_DOWN, results, [hidden, ids, down], [first]),
        Call(Kernel.MIX_EXPERTS, out, [results, ids, weights], [first, held]),
    ]


def _call_filter(out: Tensor, logits: Tensor, *rest: Any) -> list[Call]:
    return [Call(Kernel.FILTER_LOGITS, logits, [out, *rest[:4]], rest[4:])]


def _call_sample(out: Tensor, logits: Tensor, *rest: Any) -> list[Call]:
    return [Call(Kernel.SAMPLE, logits, [out, *rest[:6]], rest[6:])]


class Rule(NamedTuple):
    refuse: Callable[..., str | None]  # of the op's arguments
    calls: Callable[..., list[Call]]  # of its results, then its arguments
    dtypes: Mapping[int, tuple[torch.dtype, ...]] = {}  # by argument, if not that of the first


RULES: dict[Any, Rule] = {
    ops.linear: Rule(_refuse_projections, lambda out, *rest: [Call(Kernel.LINEAR, out, rest)]),
    ops.gated_mlp: Rule(_refuse_gated_mlp, _call_gated_mlp),
    ops.rms_norm: Rule(
        _refuse_rms_norm, lambda out, *rest: [Call(Kernel.RMS_NORM, out, rest[:2], rest[2:])]
    ),
    ops.add_rms_norm: Rule(
        _refuse_add_rms_norm,
        lambda out, *rest: [Call(Kernel.ADD_RMS_NORM, out, rest[:4], rest[4:])],
    ),
    ops.rope: Rule(_refuse_rope, _call_rope),
    ops.cached_attention: Rule(_refuse_attention, _call_attention, {5: _INDEX, 6: _INDEX}),
    ops.moe_route: Rule(_refuse_route, _call_route, {1: (torch.float32,)}),
    ops.moe_experts: Rule(_refuse_experts, _call_experts, {1: DTYPES, 2: _INDEX}),
    ops.filter_logits: Rule(_refuse_sampling, _call_filter, _SAMPLING),
    ops.sample: Rule(_refuse_sampling, _call_sample, _SAMPLING | {5: _INDEX, 6: _INDEX}),
}


def refusal(op: Any, arguments: Sequence[Any], device: str) -> str | None:
    """Why the kernel does not take these arguments, or None if it does."""
    rule, dtype = RULES[op], arguments[0].dtype
    if dtype not in rule.dtypes.get(0, DTYPES):
        return f"there is no kernel for {dtype}"
    for index, tensor in enumerate(arguments):
        if not isinstance(tensor, Tensor):
            continue
        if tensor.dtype not in (expected := rule.dtypes.get(index, (dtype,))):
            return f"an operand is {tensor.dtype} where the kernel takes {expected[0]}"
        if tensor.device.type != device:
            return f"an operand is on {tensor.device.type}"
        if tensor.layout != torch.strided or tensor.is_neg():
            return "an operand is not a plain strided tensor"
        if not 1 <= tensor.ndim <= MAX_DIMS:
            return f"the kernel takes 1 to {MAX_DIMS} dimensions"
    return rule.refuse(*arguments)
