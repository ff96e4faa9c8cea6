"""For each op: the calls into C++ that compute it, and their limits.

`emit` takes the op's result and then its operands by name, as meta tensors of the real sizes. A
limit sees those too, and fake tensors when a graph is lowered. Activations may have any strides.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from specfx.ir import ops
from specfx.ir.graph import static_int
from specfx.ir.ops.attention import Reach
from specfx.ir.ops.recurrent import NORM_EPS
from specfx.lowering.base import Kernel
from specfx.lowering.cpu import packed
from specfx.lowering.cpu.abi import ACTIVATIONS, GATINGS, MAX_DIMS, POINTWISE, SCORINGS, Call

_STRIDED = "weights must be contiguous along their rows, or along their columns"


def _is_dense_along(tensor: Tensor, dim: int) -> bool:
    return static_int(tensor.stride(dim)) == 1 or static_int(tensor.size(dim)) in (0, 1)


def _limit_weights(*weights: Tensor) -> str | None:
    is_dense = any(all(_is_dense_along(weight, dim) for weight in weights) for dim in (0, 1))
    return None if is_dense else _STRIDED


def _limit_attention(key_cache: Tensor, value_cache: Tensor, **_: Any) -> str | None:
    return _limit_state(key_cache, value_cache)


def _limit_stacks(*stacks: Tensor) -> str | None:
    is_dense = all(_is_dense_along(w, 1) or _is_dense_along(w, 2) for w in stacks)
    return None if is_dense else _STRIDED


def _in_order(function: str) -> Callable[..., list[Call]]:
    """One call, of the op's results and tensors and then its numbers, each in the op's order."""

    def emit(result: Any, **operands: Any) -> list[Call]:
        first, *others = result if isinstance(result, tuple) else (result,)
        others += (each for each in operands.values() if isinstance(each, Tensor | None))
        scalars = [each for each in operands.values() if not isinstance(each, Tensor | None)]
        scalars = [ACTIVATIONS.index(each) if isinstance(each, str) else each for each in scalars]
        return [Call(function, first, others, scalars)]

    return emit


def _rope(function: str) -> Kernel:
    def emit(out: Tensor, x: Tensor, cos: Tensor, sin: Tensor, **scalars: Any) -> list[Call]:
        angles = (each.expand(*x.shape[:-1], each.shape[-1]) for each in (cos, sin))
        return [Call(function, out, [x, *angles], [*scalars.values()])]

    return Kernel(emit)


def _with_constant(kind: str, out: Tensor, x: Tensor, constant: float) -> list[Call]:
    return [Call("pointwise", out, [x], [POINTWISE.index(kind), constant])]


def _scale(out: Tensor, x: Tensor, factor: float, divides: bool) -> list[Call]:
    return _with_constant("div" if divides else "mul", out, x, factor)


def _embedding(out: Tensor, weight: Tensor, ids: Tensor) -> list[Call]:
    return [Call("embedding", out, [weight, ids[..., None]], [False])]


def _limit_embedding(ids: Tensor, **_: Any) -> str | None:
    return None if ids.ndim < MAX_DIMS else f"the kernel gives 1 to {MAX_DIMS} dimensions"


def _attention(out: Tensor, query: Tensor, key: Tensor, value: Tensor, **rest: Any) -> list[Call]:
    caches, places, seen = ops.slots_of(rest)
    window, is_chunked, ring = (rest.get(name, 0) for name in Reach._fields)
    scalars = ring, rest["scale"], window, rest.get("softcap", 0.0), is_chunked
    optional = map(rest.get, ("sinks", "slopes", "chosen"))
    return [
        Call("write_cache", key, [value, *caches, *places], [ring]),
        Call("attend", out, [query, *caches, *seen, *optional], scalars),
    ]


def _masked_attention(out: Tensor, scale: float, **tensors: Any) -> list[Call]:
    return [Call("attend_under_mask", out, [*tensors.values()], [0, scale])]


def _paged_attention(
    out: Tensor, query: Tensor, key: Any, value: Any, pages: Tensor, **rest: Any
) -> list[Call]:
    halves, scalars = ops.halves_of(pages), (0, rest["scale"], rest["window"], rest["softcap"])
    operands = [query, *halves, rest["places"], rest["table"], rest["sinks"]]
    writes = [] if key is None else [Call("write_pages", key, [value, *halves, rest["slots"]])]
    return [*writes, Call("attend_to_pages", out, operands, scalars)]


def _limit_pages(pages: Tensor, **_: Any) -> str | None:
    return None if pages[:1, :1].is_contiguous() else "a head's part of a page must be contiguous"


def _top_keys(out: Tensor, query: Tensor, key: Tensor, cache: Tensor, **rest: Any) -> list[Call]:
    places = rest["starts"], rest["positions"]
    return [
        Call("write_cache", key, [key, cache, cache, *places], [0]),
        Call("top_keys", query, [out, rest["weights"], cache, *places], [0]),
    ]


def _recurrence(function: str, *constants: float) -> Kernel:
    """The operands that both recurrences have come first."""

    def emit(out: Tensor, state: Tensor, log: Tensor, places: Tensor, **rest: Any) -> list[Call]:
        (call,) = _in_order(function)((out, state, log, places), **rest)
        return [replace(call, scalars=[*call.scalars, *constants])]

    return Kernel(emit, lambda state, log, **_: _limit_state(state, log))


def _limit_state(*tensors: Tensor) -> str | None:
    is_dense = all(_is_dense_along(each, -1) for each in tensors)
    return None if is_dense else "the caches must be contiguous along their features"


def _route(
    results: Any, logits: Tensor, choice_bias: Any, norm_eps: float | None, **rest: Any
) -> list[Call]:
    weights, ids = results
    choice = SCORINGS.index(rest["scoring"]), rest["groups"], rest["top_groups"]
    scalars = *choice, norm_eps is not None, norm_eps or 0, rest["scale"]
    return [Call("route", weights, [ids, logits, choice_bias], scalars)]


def _experts(
    out: Tensor, x: Tensor, weights: Tensor, ids: Tensor, gate_up: Tensor, down: Tensor, **rest: Any
) -> list[Call]:
    (held, features, width), first = down.shape, rest["first_expert"]
    hidden, results = x.new_empty((ids.numel(), width)), x.new_empty((ids.numel(), features))
    kinds = ACTIVATIONS.index(rest["activation"]), GATINGS.index(rest["gating"])
    scalars = first, *kinds, rest["limit"], rest["sharpness"]
    return [
        Call("experts_up", hidden, [x, ids, gate_up, rest["gate_up_bias"]], scalars),
        Call("experts_down", results, [hidden, ids, down, rest["down_bias"]], [first]),
        Call("mix_experts", out, [results, ids, weights], [first, held]),
    ]


def _sampler(function: str) -> Kernel:
    """The logits come first, since the first operand gives the dtype."""
    return Kernel(lambda out, logits, **rest: _in_order(function)((logits, out), **rest))


KERNELS: dict[Any, Kernel] = {
    ops.linear: Kernel(_in_order("linear"), lambda weight, **_: _limit_weights(weight)),
    ops.head_linear: Kernel(_in_order("head_linear"), lambda weight, **_: _limit_stacks(weight)),
    ops.gated_mlp: Kernel(
        _in_order("gated_mlp"),
        lambda gate_weight, up_weight, **_: _limit_weights(gate_weight, up_weight),
    ),
    ops.rms_norm: Kernel(_in_order("rms_norm")),
    ops.add_rms_norm: Kernel(_in_order("add_rms_norm")),
    ops.layer_norm: Kernel(_in_order("layer_norm")),
    ops.add_layer_norm: Kernel(_in_order("add_layer_norm")),
    ops.rope: _rope("rope"),
    ops.interleaved_rope: _rope("interleaved_rope"),
    ops.activation: Kernel(_in_order("activation")),
    ops.scale: Kernel(_scale),
    ops.soft_cap: Kernel(lambda out, x, cap: _with_constant("soft_cap", out, x, cap)),
    ops.embedding: Kernel(_embedding, _limit_embedding),
    # The kernel of the op that uses such a weight reads it.
    **{op: Kernel(lambda *_, **__: [], limit) for op, limit in packed.LIMITS.items()},
    ops.cached_attention: Kernel(_attention, _limit_attention),
    ops.block_attention: Kernel(_attention, _limit_attention),
    ops.latent_attention: Kernel(ops.with_values(_attention), ops.with_values(_limit_attention)),
    ops.masked_attention: Kernel(
        _masked_attention, lambda keys, values, **_: _limit_state(keys, values)
    ),
    ops.paged_attention: Kernel(_paged_attention, _limit_pages),
    ops.top_keys: Kernel(_top_keys, lambda cache, **_: _limit_state(cache)),
    ops.short_conv: Kernel(_in_order("short_conv"), lambda history, **_: _limit_state(history)),
    ops.delta_rule: _recurrence("delta_rule", NORM_EPS),
    ops.selective_scan: _recurrence("selective_scan"),
    ops.moe_route: Kernel(_route),
    ops.moe_experts: Kernel(_experts, lambda gate_up, down, **_: _limit_stacks(gate_up, down)),
    ops.filter_logits: _sampler("filter_logits"),
    ops.sample: _sampler("sample"),
}
# No library of products is built ahead for these ops.
WITHOUT_PRODUCTS = {
    *(ops.rms_norm, ops.add_rms_norm, ops.layer_norm, ops.add_layer_norm),
    *(ops.rope, ops.interleaved_rope, ops.activation, ops.scale, ops.soft_cap, ops.embedding),
    *(ops.moe_route, ops.filter_logits, ops.sample),
}
