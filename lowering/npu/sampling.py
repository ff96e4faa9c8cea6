"""Top-k and top-p on the vendor's kernel, in float32, since an NPU has no float64.

The kernel keeps all that tie with the k-th logit, and at top-p's cut the higher ids. It has no
setting for "no top-k". `top_ks` are the values that the rows' top-k takes, as the host knows them.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from specfx.ir import sampling
from specfx.lowering.npu import vendor
from specfx.lowering.npu.tracing import when_run

TopKs = Collection[int]

MAX_TOP_K = 1024
_REALS = ("temperature", "top_p", "min_p")


def _among_top_k(logits: Tensor, top_k: Tensor, most: int, keeps_ties: bool) -> Tensor:
    """Equal logits rank by falling place."""
    kth = logits.topk(most).values.gather(1, top_k.clamp(1, most)[:, None] - 1)
    is_kept = logits >= kth
    if not keeps_ties:
        spare = is_kept.sum(1, keepdim=True) - top_k[:, None]
        is_tied = logits == kth
        is_kept = is_kept & ~(is_tied & (is_tied.cumsum(1) <= spare))
    return is_kept | ((top_k < 1) | (top_k > most))[:, None]


def _kept(
    logits: Tensor,
    settings: Mapping[str, Tensor],
    keeps_ties: bool,
    favours_high_ids: bool,
    top_ks: TopKs,
) -> Tensor:
    temperature, top_p, min_p = (settings[name].float()[:, None] for name in _REALS)
    top_k, size = settings["top_k"].masked_fill(settings["temperature"] == 0, 1), logits.shape[1]
    ranked = logits.float() if favours_high_ids else logits.float().flip(1)
    most = max(k for k in (1, *top_ks) if k < size or k == 1)
    is_kept = _among_top_k(ranked, top_k, most, keeps_ties)

    best = ranked.amax(1, keepdim=True)
    scaled = ((ranked - best) / temperature.abs()).masked_fill(ranked == best, 0)
    # The kernel's own top-k has nothing left to cut, but lets it skip the rest of a row.
    is_bounded = min(top_ks) > 0 and max(top_ks) == most <= MAX_TOP_K
    nucleus: Tensor = vendor.top_k_top_p(
        scaled.masked_fill(~is_kept, -torch.inf),
        top_p[:, 0],
        top_k.int() if is_bounded else None,
    )
    is_kept = is_kept & ((nucleus > -torch.inf) | (top_p == 1))
    is_kept = is_kept & ((scaled >= min_p.log()) | (min_p == 0))
    return is_kept if favours_high_ids else is_kept.flip(1)


def filter_logits(
    logits: Tensor, keeps_ties: bool, favours_high_ids: bool, top_ks: TopKs, **settings: Any
) -> Tensor:
    is_kept = _kept(logits, settings, keeps_ties, favours_high_ids, top_ks)
    is_bad = when_run(sampling.bad_rows, logits, *settings.values())
    return logits.masked_fill(~(is_kept | is_bad[:, None]), -torch.inf).contiguous()


def sample(
    logits: Tensor, seed: Tensor, position: Tensor, stream: int, top_ks: TopKs, **settings: Any
) -> Tensor:
    """The noise is the reference's, so that a seed means the same as on other devices."""
    is_kept = _kept(logits, settings, False, False, top_ks)
    operands = logits.float(), is_kept, settings["temperature"].float(), seed, position, stream
    tokens: Tensor = when_run(sampling.race, *operands)
    is_bad = when_run(sampling.bad_rows, logits, *settings.values())
    return tokens.masked_fill(is_bad, sampling.BAD_ROW)
