"""What every target's kernels ask of an op's operands. A target may add limits of its own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from specfx.ir import ops
from specfx.ir.graph import source_line
from specfx.ir.references import ACTIVATIONS, SCORINGS
from specfx.ir.report import Declined, StageRecord
from specfx.ir.sampling import MAX_VOCABULARY

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
LOGITS_DTYPES = (*DTYPES, torch.float64)

_MISFIT = "the operands' shapes do not fit together"
_INDEX, _REAL = (torch.int64,), (torch.float64,)
_SAMPLING = {0: LOGITS_DTYPES, 1: _REAL, 2: _INDEX, 3: _REAL, 4: _REAL}


def _misfit(operand: Tensor | None, *shape: Any) -> bool:
    return operand is not None and (
        operand.ndim != len(shape)
        or any(statically_known_true(a != b) for a, b in zip(operand.shape, shape, strict=True))
    )


def _refuse_projections(x: Tensor, *operands: Any) -> str | None:
    weights, biases = operands[0::2], operands[1::2]
    features = weights[0].shape[0]
    if any(_misfit(w, features, x.shape[-1]) for w in weights) or any(
        _misfit(b, features) for b in biases
    ):
        return _MISFIT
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
    key_cache, value_cache, starts, positions, *reads = (t for t in rest if isinstance(t, Tensor))
    if any(tensor.ndim != 3 for tensor in (query, key, value, key_cache)):
        return _MISFIT
    (tokens, heads, depth), (cache_heads, slots, _) = query.shape, key_cache.shape
    if any(_misfit(each, tokens) for each in reads):
        return _MISFIT
    tokens = key.shape[0] if reads else tokens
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
    return None if activation in ACTIVATIONS else f"no {activation}"


def _refuse_sampling(logits: Tensor, *rest: Any) -> str | None:
    if logits.ndim != 2 or any(_misfit(s, logits.shape[0]) for s in rest if isinstance(s, Tensor)):
        return _MISFIT
    is_empty, is_vast = logits.shape[1] == 0, logits.shape[1] > MAX_VOCABULARY
    fits = not (statically_known_true(is_empty) or statically_known_true(is_vast))
    return None if fits else f"the kernel takes 1 to {MAX_VOCABULARY} tokens"


class Rule(NamedTuple):
    refuse: Callable[..., str | None]  # of the op's arguments
    dtypes: Mapping[int, tuple[torch.dtype, ...]] = {}  # by argument, if not that of the first


RULES: dict[Any, Rule] = {
    ops.linear: Rule(_refuse_projections),
    ops.gated_mlp: Rule(_refuse_gated_mlp),
    ops.rms_norm: Rule(_refuse_rms_norm),
    ops.add_rms_norm: Rule(_refuse_add_rms_norm),
    ops.rope: Rule(_refuse_rope),
    ops.cached_attention: Rule(_refuse_attention, {5: _INDEX, 6: _INDEX}),
    ops.block_attention: Rule(_refuse_attention, dict.fromkeys(range(5, 9), _INDEX)),
    ops.moe_route: Rule(_refuse_route, {1: (torch.float32,)}),
    ops.moe_experts: Rule(_refuse_experts, {1: DTYPES, 2: _INDEX}),
    ops.filter_logits: Rule(_refuse_sampling, _SAMPLING),
    ops.sample: Rule(_refuse_sampling, _SAMPLING | {5: _INDEX, 6: _INDEX}),
}


def oddity(tensor: Tensor, dtypes: Sequence[torch.dtype], device: str) -> str | None:
    """What keeps a kernel from reading this tensor, if anything."""
    if tensor.dtype not in dtypes:
        return f"an operand is {tensor.dtype} where the kernel takes {dtypes[0]}"
    if tensor.device.type != device:
        return f"an operand is on {tensor.device.type}"
    if tensor.layout != torch.strided or tensor.is_neg():
        return "an operand is not a plain strided tensor"
    return None if tensor.ndim else "an operand has no dimensions"


def refusal(op: Any, arguments: Sequence[Any], device: str) -> str | None:
    """Why no kernel takes these arguments, or None."""
    rule, dtype = RULES[op], arguments[0].dtype
    if dtype not in rule.dtypes.get(0, DTYPES):
        return f"there is no kernel for {dtype}"
    for index, tensor in enumerate(arguments):
        dtypes = rule.dtypes.get(index, (dtype,))
        if isinstance(tensor, Tensor) and (reason := oddity(tensor, dtypes, device)):
            return reason
    return rule.refuse(*arguments)


def accepted_ops(
    graph: Graph, record: StageRecord, refuse: Callable[[Node], str | None]
) -> list[Node]:
    """The nodes that get a kernel. `record` counts them, and has the reason for each other op."""
    accepted = []
    for node in graph.nodes:
        if name := ops.NAMES.get(node.target):
            if reason := refuse(node):
                record.declined.append(
                    Declined(name, f"runs its reference: {reason}", source_line(node))
                )
            else:
                accepted.append(node)
                record.changed[name] += 1
    return accepted
