"""For each op: what its C++ kernel refuses, and the calls that compute it.

The refusals see fake tensors when a graph is lowered, and meta tensors of the real sizes when a
plan is made. Activations may have any strides.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from specfx.ir import ops
from specfx.ir.graph import static_int
from specfx.lowering.cpu.abi import ACTIVATIONS, DTYPES, MAX_DIMS, Call, Kernel

_MISFIT = "the operands' shapes do not fit together"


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
        return "weights must be contiguous along their rows, or along their columns"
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


class Rule(NamedTuple):
    refuse: Callable[..., str | None]  # of the op's arguments
    calls: Callable[..., list[Call]]  # of its results, then its arguments
    index_arguments: tuple[int, ...] = ()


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
    ops.cached_attention: Rule(_refuse_attention, _call_attention, index_arguments=(5, 6)),
}


def refusal(op: Any, arguments: Sequence[Any], device: str) -> str | None:
    """Why the kernel does not take these arguments, or None if it does."""
    rule, dtype = RULES[op], arguments[0].dtype
    if dtype not in DTYPES:
        return f"there is no kernel for {dtype}"
    for index, tensor in enumerate(arguments):
        if not isinstance(tensor, Tensor):
            continue
        expected = torch.int64 if index in rule.index_arguments else dtype
        if tensor.dtype != expected:
            return f"an operand is {tensor.dtype} where the kernel takes {expected}"
        if tensor.device.type != device:
            return f"an operand is on {tensor.device.type}"
        if tensor.layout != torch.strided or tensor.is_neg():
            return "an operand is not a plain strided tensor"
        if not 1 <= tensor.ndim <= MAX_DIMS:
            return f"the kernel takes 1 to {MAX_DIMS} dimensions"
    return rule.refuse(*arguments)
