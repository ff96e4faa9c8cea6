"""Top-k and top-p on the vendor's kernel, in float32, since an NPU has no float64.

The kernel keeps all that tie with the k-th logit, and at top-p's cut the higher ids. It has no
setting for "no top-k". `top_ks` are the values that the rows' top-k takes, as the host knows them.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from specfx.ir import sampling
from specfx.lowering.npu import noise, vendor
from specfx.lowering.npu.tracing import when_run

TopKs = Collection[int]

MAX_TOP_K = 1024
_LONGEST_WAIT = 64  # in float32, the noise can round to 1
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


def _most_kept(top_ks: TopKs, size: int) -> tuple[int, bool]:
    """The largest top-k that cuts anything, and whether every row has one within the kernel's."""
    most = max(k for k in (1, *top_ks) if k < size or k == 1)
    return most, min(top_ks) > 0 and max(top_ks) == most <= MAX_TOP_K


def _kept(
    logits: Tensor,
    settings: Mapping[str, Tensor],
    keeps_ties: bool,
    favours_high_ids: bool,
    top_ks: TopKs,
) -> tuple[Tensor, Tensor]:
    """Which tokens are kept, and the scaled logits. Unless `favours_high_ids`, both are flipped."""
    temperature, top_p, min_p = (settings[name].float()[:, None] for name in _REALS)
    top_k, size = settings["top_k"].masked_fill(settings["temperature"] == 0, 1), logits.shape[1]
    ranked = logits.float() if favours_high_ids else logits.float().flip(1)
    most, is_bounded = _most_kept(top_ks, size)
    is_kept = _among_top_k(ranked, top_k, most, keeps_ties)

    best = ranked.amax(1, keepdim=True)
    scaled = ((ranked - best) / temperature.abs()).masked_fill(ranked == best, 0)
    # The kernel's own top-k has nothing left to cut, but lets it skip the rest of a row.
    nucleus: Tensor = vendor.top_k_top_p(
        scaled.masked_fill(~is_kept, -torch.inf),
        top_p[:, 0],
        top_k.int() if is_bounded else None,
    )
    is_kept = is_kept & ((nucleus > -torch.inf) | (top_p == 1))
    return is_kept & ((scaled >= min_p.log()) | (min_p == 0)), scaled


def filter_logits(
    logits: Tensor, keeps_ties: bool, favours_high_ids: bool, top_ks: TopKs, **settings: Any
) -> Tensor:
    is_kept, _ = _kept(logits, settings, keeps_ties, favours_high_ids, top_ks)
    is_kept = is_kept if favours_high_ids else is_kept.flip(1)
    is_bad = when_run(sampling.bad_rows, logits, *settings.values())
    return logits.masked_fill(~(is_kept | is_bad[:, None]), -torch.inf).contiguous()


def race(scaled: Tensor, seed: Tensor, position: Tensor, stream: int, most: int | None) -> Tensor:
    """The winner of each row. If at most `most` of its logits are finite, only those get noise."""
    ids = None
    if most:
        scaled, ids = scaled.topk(most, sorted=False)
    drawn = noise.uniform(seed, stream, position, scaled.shape[1] if ids is None else ids)
    waits = (-torch.log1p(-drawn)).clamp(max=_LONGEST_WAIT)
    places = (scaled - waits.log()).argmax(1, keepdim=True)
    return (places if ids is None else ids.gather(1, places))[:, 0]


def sample(
    logits: Tensor, seed: Tensor, position: Tensor, stream: int, top_ks: TopKs, **settings: Any
) -> Tensor:
    """The noise is the reference's, so that a seed means the same as on other devices."""
    is_kept, scaled = _kept(logits, settings, False, False, top_ks)
    most, is_bounded = _most_kept(top_ks, logits.shape[1])
    running = scaled.masked_fill(~is_kept, -torch.inf).flip(1)
    tokens: Tensor = when_run(race, running, seed, position, stream, most if is_bounded else None)
    is_bad = when_run(sampling.bad_rows, logits, *settings.values())
    return tokens.masked_fill(is_bad, sampling.BAD_ROW)
