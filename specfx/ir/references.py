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
    of them. A `window` or `softcap` of 0 is none.
    """
    key_cache.index_copy_(1, starts + positions, key.transpose(0, 1).to(key_cache.dtype))
    value_cache.index_copy_(1, starts + positions, value.transpose(0, 1).to(value_cache.dtype))

    wide = accumulation_dtype(query.dtype)
    grouped = query.to(wide).unflatten(1, (key_cache.shape[0], -1))
    out = query.new_empty((*query.shape[:2], value_cache.shape[-1]))
    places = zip(starts.tolist(), positions.tolist(), strict=True)
    done = 0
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
        out[tokens] = torch.einsum("hgts,hsd->thgd", weights, values).flatten(1, 2)
    return out
