"""What each specfx op computes, in plain PyTorch. Kernels are tested against these."""

from collections.abc import Callable
from functools import partial
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}
SCORINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": partial(F.softmax, dim=-1),
    "sigmoid": torch.sigmoid,
    "chosen_softmax": lambda logits: logits,
}


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias).contiguous()


def gated_mlp(
    x: Tensor,
    gate_weight: Tensor,
    gate_bias: Tensor | None,
    up_weight: Tensor,
    up_bias: Tensor | None,
    activation: str,
) -> Tensor:
    """The hidden layer of a gated MLP. Its down projection is an ordinary `linear`."""
    gate = ACTIVATIONS[activation](linear(x, gate_weight, gate_bias))
    return gate * linear(x, up_weight, up_bias)


def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, weight_offset: float, round_first: bool
) -> Tensor:
    """Normalise the last dimension and scale it by `weight + weight_offset`.

    Models differ in whether they round to `x.dtype` before they scale, or only after.
    """
    wide = x.to(accumulation_dtype(x.dtype))
    normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
    if round_first:
        normed = normed.to(x.dtype)
    if weight is not None:
        normed = normed * (weight.to(normed.dtype) + weight_offset)
    return normed.to(x.dtype).contiguous()


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    weight_offset: float,
    round_first: bool,
) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual`, and that sum."""
    total = (x + residual).contiguous()
    return rms_norm(total, weight, eps, weight_offset, round_first), total


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the first `cos.shape[-1]` features, pairing one half with the other."""
    width = cos.shape[-1]
    turned, kept = x[..., :width], x[..., width:]
    first, second = turned[..., : width // 2], turned[..., width // 2 :]
    turned = turned * cos + torch.cat((-second, first), dim=-1) * sin
    return torch.cat((turned, kept), dim=-1).contiguous()


def cached_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    starts: Tensor,
    positions: Tensor,
    scale: float,
    window: int,
    softcap: float,
) -> Tensor:
    """Write each token's key and value to the cache, then attend causally within its sequence.

    Query, key and value are [tokens, heads, features], with the tokens of all sequences packed
    together. The caches are [kv heads, slots, features]. Token `t` has slot
    `starts[t] + positions[t]` and sees the slots from `starts[t]` to its own, or the last `window`
    of them. A `window` or `softcap` of 0 is none. What a slot holds, even a NaN, has no effect on
    a token that does not see it. `starts` and `positions` may lie on the host.
    """
    _write(key, value, key_cache, value_cache, starts + positions)
    return _attend(query, key_cache, value_cache, starts, positions, scale, window, softcap)


def block_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    starts: Tensor,
    positions: Tensor,
    first_slots: Tensor,
    reaches: Tensor,
    scale: float,
) -> Tensor:
    """As `cached_attention`, but the queries need not be the keys' tokens, and may look ahead.

    Query `q` sees the slots from `first_slots[q]` to `first_slots[q] + reaches[q]`.
    """
    _write(key, value, key_cache, value_cache, starts + positions)
    return _attend(query, key_cache, value_cache, first_slots, reaches, scale, 0, 0.0)


def _write(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    slots = slots.to(key_cache.device)
    key_cache.index_copy_(1, slots, key.transpose(0, 1).to(key_cache.dtype))
    value_cache.index_copy_(1, slots, value.transpose(0, 1).to(value_cache.dtype))


def _attend(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    starts: Tensor,
    positions: Tensor,
    scale: float,
    window: int,
    softcap: float,
) -> Tensor:
    wide = accumulation_dtype(query.dtype)
    grouped = query.to(wide).unflatten(1, (key_cache.shape[0], -1))
    out = query.new_empty((*query.shape[:2], value_cache.shape[-1]))
    places = zip(starts.tolist(), positions.tolist(), strict=True)
    positions, done = positions.to(query.device), 0
    for start, run in groupby(places, key=lambda place: place[0]):
        own = [position for _, position in run]
        tokens = slice(done, done + len(own))
        done = tokens.stop
        first, end = max(0, min(own) + 1 - window) if window else 0, max(own) + 1
        keys = key_cache[:, start + first : start + end].to(wide)
        values = value_cache[:, start + first : start + end].to(wide)

        scores = torch.einsum("thgd,hsd->hgts", grouped[tokens], keys) * scale
        if softcap:
            scores = torch.tanh(scores / softcap) * softcap
        age = positions[tokens, None] - torch.arange(first, end, device=query.device)
        hidden = (age < 0) | (age >= window) if window else age < 0
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        out[tokens] = _mix(weights, values, hidden).flatten(1, 2)
    return out


def _mix(weights: Tensor, values: Tensor, hidden: Tensor) -> Tensor:
    """A weight of 0 does not hide a NaN or an infinity, so those are added apart from the rest."""
    weighted_sum = partial(torch.einsum, "hgts,hsd->thgd")
    mixed = weighted_sum(weights, values)
    if len(hidden) == 1 or not mixed.isnan().any():
        return mixed
    finite = values.nan_to_num(0, 0, 0)
    others = values - finite
    seen = torch.stack([others[:, ~own].sum(1) for own in hidden])
    return weighted_sum(weights, finite) + seen[:, :, None]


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


def moe_experts(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    gate_up: Tensor,
    down: Tensor,
    activation: str,
    first_expert: int,
    num_experts: int,
) -> Tensor:
    """The weighted sum of the gated MLPs that `ids` names for each row of `x`.

    `gate_up` is [experts, 2 * hidden, features] and `down` is [experts, features, hidden]. They
    hold the experts from `first_expert` on, of `num_experts` on all ranks. Any other id adds
    nothing, and its row of `x` is not read for it.
    """
    places = ids - first_expert
    is_held = (places >= 0) & (places < len(down))
    results = x.new_zeros((*ids.shape, down.shape[1]))
    for expert in places[is_held].unique().tolist():
        rows, slots = (places == expert).nonzero(as_tuple=True)
        gate, up = F.linear(x[rows], gate_up[expert]).chunk(2, -1)
        hidden = ACTIVATIONS[activation](gate) * up
        results[rows, slots] = F.linear(hidden, down[expert]).to(x.dtype)
    return (results * weights.where(is_held, 0)[..., None]).sum(1).to(x.dtype)
