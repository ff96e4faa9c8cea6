"""For each op: the limits of its C++ kernel, and the calls that compute it.

The limits see fake tensors when a graph is lowered, and meta tensors of the real sizes when a
plan is made. Activations may have any strides.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from specfx.ir import ops
from specfx.ir.graph import static_int
from specfx.lowering import operands
from specfx.lowering.cpu.abi import ACTIVATIONS, MAX_DIMS, SCORINGS, Call, Kernel

_STRIDED = "weights must be contiguous along their rows, or along their columns"


def _is_dense_along(tensor: Tensor, dim: int) -> bool:
    return static_int(tensor.stride(dim)) == 1 or static_int(tensor.size(dim)) in (0, 1)


def _limit_projections(_: Tensor, *rest: Any) -> str | None:
    weights = rest[:4:2]
    is_dense = any(all(_is_dense_along(weight, dim) for weight in weights) for dim in (0, 1))
    return None if is_dense else _STRIDED


def _limit_attention(*arguments: Any) -> str | None:
    is_dense = all(_is_dense_along(cache, -1) for cache in arguments[3:5])
    return None if is_dense else "the caches must be contiguous along their features"


def _limit_experts(*arguments: Any) -> str | None:
    is_dense = all(_is_dense_along(w, 1) or _is_dense_along(w, 2) for w in arguments[3:5])
    return None if is_dense else _STRIDED


def _call_gated_mlp(out: Tensor, *rest: Any) -> list[Call]:
    return [Call(Kernel.GATED_MLP, out, rest[:-1], [ACTIVATIONS.index(rest[-1])])]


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


def _call_block_attention(
    out: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any
) -> list[Call]:
    return [
        Call(Kernel.WRITE_CACHE, key, [value, *rest[:4]]),
        Call(Kernel.ATTEND, out, [query, *rest[:2], *rest[4:6]], [rest[6], 0, 0.0]),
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
    calls: Callable[..., list[Call]]  # of the op's results, then its arguments
    limit: Callable[..., str | None] = lambda *_: None  # of its arguments


RULES: dict[Any, Rule] = {
    ops.linear: Rule(lambda out, *rest: [Call(Kernel.LINEAR, out, rest)], _limit_projections),
    ops.gated_mlp: Rule(_call_gated_mlp, _limit_projections),
    ops.rms_norm: Rule(lambda out, *rest: [Call(Kernel.RMS_NORM, out, rest[:2], rest[2:])]),
    ops.add_rms_norm: Rule(lambda out, *rest: [Call(Kernel.ADD_RMS_NORM, out, rest[:4], rest[4:])]),
    ops.rope: Rule(_call_rope),
    ops.cached_attention: Rule(_call_attention, _limit_attention),
    ops.block_attention: Rule(_call_block_attention, _limit_attention),
    ops.moe_route: Rule(_call_route),
    ops.moe_experts: Rule(_call_experts, _limit_experts),
    ops.filter_logits: Rule(_call_filter),
    ops.sample: Rule(_call_sample),
}


def refusal(op: Any, arguments: Sequence[Any], device: str = "cpu") -> str | None:
    """Why the kernel does not take these arguments, or None if it does."""
    if any(isinstance(each, Tensor) and each.ndim > MAX_DIMS for each in arguments):
        return f"the kernel takes 1 to {MAX_DIMS} dimensions"
    return operands.refusal(op, arguments, device) or RULES[op].limit(*arguments)
