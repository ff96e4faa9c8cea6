"""A mixture of experts: the choice of each token's experts, and their weighted sum."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from specfx.ir.ops.definition import DTYPES, INDEX, MISFIT, OpDef, define, misfit, misfit_if
from specfx.ir.ops.elementwise import ACTIVATIONS, check_activation

SCORINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": partial(F.softmax, dim=-1),
    "sigmoid": torch.sigmoid,
    "chosen_softmax": lambda logits: logits,
}


def _moe_route(
    logits: Tensor,
    choice_bias: Tensor | None,
    scoring: str,
    top_k: int,
    groups: int,
    top_groups: int,
    norm_eps: float | None,
    scale: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The weights and the ids of each token's `top_k` experts, best first.

    Scores are the "softmax" or the "sigmoid" of the logits; "chosen_softmax" takes the softmax of
    the chosen logits alone. `choice_bias` sways the choice, and not the weights. Of several
    `groups` of experts, only the `top_groups` with the best two scores can be chosen from. Weights
    are divided by their sum plus `norm_eps`, unless that is None.
    """
    scores = SCORINGS[scoring](logits.float())  # as models do, even in float64
    merits = scores if choice_bias is None else scores + choice_bias
    if top_groups < groups:
        grouped = merits.unflatten(-1, (groups, -1))
        best = grouped.topk(2).values.sum(-1).topk(top_groups).indices
        is_closed = best.new_ones(grouped.shape[:-1], dtype=torch.bool).scatter(-1, best, False)
        merits = grouped.masked_fill(is_closed[..., None], -torch.inf).flatten(-2)
    ids = merits.topk(top_k).indices
    weights = scores.gather(-1, ids)
    if scoring == "chosen_softmax":
        weights = weights.softmax(-1)
    if norm_eps is not None:
        weights = weights / (weights.sum(-1, keepdim=True) + norm_eps)
    return (weights * scale).to(dtype).contiguous(), ids.contiguous()


def _fake_route(logits: Tensor, top_k: int, dtype: torch.dtype, **_: Any) -> tuple[Tensor, Tensor]:
    shape = (*logits.shape[:-1], top_k)
    return logits.new_empty(shape, dtype=dtype), logits.new_empty(shape, dtype=torch.int64)


def _check_route(
    logits: Tensor, scoring: str, top_k: int, groups: int, top_groups: int, **rest: Any
) -> str | None:
    experts = logits.shape[-1]
    if scoring not in SCORINGS or rest["dtype"] not in DTYPES:
        return f"there is no kernel for {rest['dtype'] if scoring in SCORINGS else scoring}"
    faults = [top_k < 0, top_k > experts, not 0 < top_groups <= groups]
    if 0 < top_groups < groups:
        faults += experts % groups != 0, experts < 2 * groups
    return misfit_if(*faults, misfit(rest["choice_bias"], experts))


moe_route = define(
    OpDef(_moe_route, _fake_route, _check_route, {"choice_bias": [torch.float32]}, rows=("logits",))
)


def _clamped(projected: Tensor, _: Any, limit: float, sharpness: float) -> Tensor:
    gate, up = projected[..., ::2].clamp(max=limit), projected[..., 1::2].clamp(-limit, limit)
    return (up + 1) * (gate * torch.sigmoid(gate * sharpness))


def _halves(projected: Tensor, activation: Callable[[Tensor], Tensor], *_: float) -> Tensor:
    gate, up = projected.chunk(2, -1)
    return activation(gate) * up


# How an expert's hidden layer follows from its first projection. "clamped" is GPT-OSS's.
GATINGS: dict[str, Callable[..., Tensor]] = {
    "halves": _halves,
    "none": lambda projected, activation, *_: activation(projected),
    "clamped": _clamped,
}


def _moe_experts(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    gate_up: Tensor,
    down: Tensor,
    activation: str,
    first_expert: int,
    num_experts: int,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gating: str = "halves",
    limit: float = 0.0,
    sharpness: float = 1.0,
) -> Tensor:
    """The weighted sum of the MLPs that `ids` names for each row of `x`.

    `gate_up` is [experts, 2 * hidden, features] and `down` is [experts, features, hidden]. They
    hold the experts from `first_expert` on, of `num_experts` on all ranks. Any other id adds
    nothing, and its row of `x` is not read for it. Without a `gating`, `gate_up` is half as long.
    """
    places = ids - first_expert
    is_held = (places >= 0) & (places < len(down))
    results = x.new_zeros((*ids.shape, down.shape[1]))
    for expert in places[is_held].unique().tolist():
        rows, slots = (places == expert).nonzero(as_tuple=True)
        biases = [None if each is None else each[expert] for each in (gate_up_bias, down_bias)]
        projected = F.linear(x[rows], gate_up[expert], biases[0])
        hidden = GATINGS[gating](projected, ACTIVATIONS[activation], limit, sharpness)
        results[rows, slots] = F.linear(hidden, down[expert], biases[1]).to(x.dtype)
    return (results * weights.where(is_held, 0)[..., None]).sum(1).to(x.dtype)


def _check_experts(
    x: Tensor, weights: Tensor, ids: Tensor, gate_up: Tensor, down: Tensor, **rest: Any
) -> str | None:
    if (x.ndim, ids.ndim, down.ndim) != (2, 2, 3):
        return MISFIT
    if rest["gating"] not in GATINGS:
        return f"no {rest['gating']}"
    (tokens, depth), top_k, (experts, features, hidden) = x.shape, ids.shape[1], down.shape
    width = hidden if rest["gating"] == "none" else 2 * hidden
    reason = misfit_if(
        *(misfit(table, tokens, top_k) for table in (ids, weights)),
        misfit(gate_up, experts, width, depth),
        misfit(rest["gate_up_bias"], experts, width)
        or misfit(rest["down_bias"], experts, features),
    )
    return reason or check_activation(rest["activation"])


moe_experts = define(
    OpDef(
        _moe_experts,
        lambda x, down, **_: x.new_empty((x.shape[0], down.shape[1])),
        _check_experts,
        {"weights": DTYPES, "ids": INDEX},
        rows=("x", "weights", "ids"),
        takes_any_rows=False,
        waits=True,
    )
)
