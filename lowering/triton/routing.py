"""Each token's choice of experts, by one warp. Equal scores go to the lower id."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specfx.lowering.triton.elements import INF, LAST, Strided, at, begin, read, write
from specfx.lowering.triton.launching import as_rows, constants, launch, power_of_two


@triton.jit
def _softmax(x: tl.tensor, mask: tl.tensor) -> tl.tensor:
    x = tl.where(mask, x, -INF)
    weights = tl.exp(x - tl.max(x))
    return weights / tl.sum(weights)


@triton.jit
def _in_best_groups(merits: tl.tensor, ids: tl.tensor, TOP_GROUPS: tl.constexpr) -> tl.tensor:
    """A column that says for each group whether its best two merits are among the highest."""
    best = tl.max(merits, 1)
    first = tl.min(tl.where(merits == best[:, None], ids, LAST), 1)
    sums = best + tl.max(tl.where(ids == first[:, None], -INF, merits), 1)
    groups = tl.arange(0, merits.shape[0])
    ours, theirs = sums[:, None], sums[None, :]
    is_ahead = (theirs > ours) | ((theirs == ours) & (groups[None, :] < groups[:, None]))
    return tl.sum(is_ahead.to(tl.int32), 1, keep_dims=True) < TOP_GROUPS


@triton.jit
def _route(
    logits: Strided,
    bias: Strided,
    out_weights: Strided,
    out_ids: Strided,
    norm_eps: tl.tensor,
    scale: tl.tensor,
    SCORING: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    SIZES: tl.constexpr,
    PADDED: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """SIZES is the groups, the experts in each, and the choices."""
    begin(OVERLAPS)
    token, places = tl.program_id(0), tl.arange(0, PADDED[2])
    groups, members = tl.arange(0, PADDED[0])[:, None], tl.arange(0, PADDED[1])[None, :]
    ids, is_open = groups * SIZES[1] + members, (groups < SIZES[0]) & (members < SIZES[1])
    scores = read(logits, (token, ids), is_open)
    if SCORING == "softmax":
        scores = _softmax(scores, is_open)
    elif SCORING == "sigmoid":
        scores = tl.sigmoid(scores)
    merits = scores
    if bias is not None:
        merits += read(bias, (ids,), is_open)
    merits = tl.where(is_open, tl.where(merits == merits, merits, INF), -INF)  # as topk has NaN
    if SIZES[0] > TOP_GROUPS:
        merits = tl.where(_in_best_groups(merits, ids, TOP_GROUPS), merits, -INF)

    weights, chosen = tl.zeros([PADDED[2]], tl.float32), tl.zeros([PADDED[2]], tl.int32)
    for place in range(SIZES[2]):
        best = tl.max(tl.where(is_open, merits, -INF))
        choice = tl.min(tl.where(is_open & (merits == best), ids, LAST))
        is_choice = is_open & (ids == choice)
        weights = tl.where(places == place, tl.sum(tl.where(is_choice, scores, 0.0)), weights)
        chosen = tl.where(places == place, choice, chosen)
        is_open &= ~is_choice

    is_place = places < SIZES[2]
    if SCORING == "chosen_softmax":
        weights = _softmax(weights, is_place)
    if norm_eps is not None:
        weights /= tl.sum(weights) + norm_eps
    write(out_weights, (token, places), weights * scale, is_place)
    tl.store(at(out_ids, (token, places)), chosen, is_place)


def moe_route(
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
    shape, rows = (*logits.shape[:-1], top_k), as_rows(logits)
    weights, ids = (logits.new_empty(shape, dtype=each) for each in (dtype, torch.int64))
    groups = groups if top_groups < groups else 1
    sizes = groups, rows.shape[1] // groups, top_k
    grid, padded = (len(rows) if top_k else 0,), constants(*map(power_of_two, sizes))
    operands = rows, choice_bias, as_rows(weights), as_rows(ids), norm_eps, scale
    launch(_route, grid, *operands, scoring, top_groups, SIZES=sizes, PADDED=padded, num_warps=1)
    return weights, ids
