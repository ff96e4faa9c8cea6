"""What the sampling ops compute, by sorting. Each setting holds one value for each row."""

from typing import Literal

import torch
from torch import Tensor

from specfx.errors import ArgumentError
from specfx.ir import noise

# The top-k that a target's sampler takes, if it has one.
TopK = Literal["per row", "fixed"] | None

BAD_ROW = -1
MAX_VOCABULARY = 2**31 - 256  # kernels hold a token's id in 32 bits

RANGES = {
    "temperature": "finite and at least 0",
    "top_k": "at least 1, or 0 or -1 for no limit",
    "top_p": "from 0 to 1",
    "min_p": "from 0 to 1",
}


def filter_logits(
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
    keeps_ties: bool,
    favours_high_ids: bool,
) -> Tensor:
    """A copy with -inf outside the kept set. Temperature shapes that set, but scales nothing.

    Equal logits rank by id, low ones first unless `favours_high_ids`. With `keeps_ties`, top-k
    keeps all that equal the k-th. A bad row is copied as it is.
    """
    settings = temperature, top_k, top_p, min_p
    wide = logits.double().flip(-1) if favours_high_ids else logits.double()
    is_kept = _kept(wide, *settings, keeps_ties)
    is_kept = is_kept.flip(-1) if favours_high_ids else is_kept
    is_bad = bad_rows(wide, *settings)
    return logits.masked_fill(~(is_kept | is_bad[:, None]), -torch.inf).contiguous()


def sample(
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
    seed: Tensor,
    position: Tensor,
    stream: int,
) -> Tensor:
    """The kept token whose scaled logit is highest once Gumbel noise is added, or `BAD_ROW`."""
    wide, settings = logits.double(), (temperature, top_k, top_p, min_p)
    waits = -torch.log1p(-noise.uniform(seed, stream, position, logits.shape[1]))
    finishes = _gaps(wide, temperature) + waits.log()
    winners = finishes.where(_kept(wide, *settings), torch.inf).argmin(-1)
    return winners.masked_fill(bad_rows(wide, *settings), BAD_ROW)


def accept_drafts(chosen: Tensor, drafts: Tensor, counts: Tensor) -> Tensor:
    """For each sequence, how many of its first drafts equal the target's tokens, and the next.

    A row of `drafts` holds `counts[row]` of them. `chosen` has the target's token before each
    draft and after the last, sequence after sequence.
    """
    firsts = (counts + 1).cumsum(0) - (counts + 1)
    places = torch.arange(drafts.shape[1], device=drafts.device)
    theirs = chosen[firsts[:, None] + places.minimum(counts[:, None])]
    kept = ((drafts == theirs) & (places < counts[:, None])).cumprod(1).sum(1)
    return torch.stack([kept, chosen[firsts + kept]], dim=1)


def _gaps(logits: Tensor, temperature: Tensor) -> Tensor:
    """How far each scaled logit lies below its row's best. Infinite ones share all the chance."""
    best = logits.amax(-1, keepdim=True)
    return ((best - logits) / temperature[:, None].abs()).masked_fill(logits == best, 0)


def _kept(
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
    keeps_ties: bool = False,
) -> Tensor:
    ranked, ids = logits.sort(dim=-1, descending=True, stable=True)
    places = torch.arange(ranked.shape[1], device=ranked.device)
    count = top_k.where(top_k > 0, len(places)).clamp(max=len(places))
    count = count.where(temperature > 0, 1)[:, None]
    is_kept = ranked >= ranked.gather(1, count - 1) if keeps_ties else places < count

    weights = (-_gaps(ranked, temperature)).exp() * is_kept
    sums = weights.cumsum(-1)
    is_kept &= (sums.roll(1, -1) < top_p[:, None] * sums[:, -1:]) | (top_p[:, None] == 1)
    best = ranked[:, :1]
    least = best.where(best.isinf(), best + (temperature * min_p.log())[:, None])
    is_kept &= (ranked >= least) | (min_p[:, None] == 0)
    is_kept |= places == 0
    return torch.zeros_like(is_kept).scatter(1, ids, is_kept)


def bad_rows(
    logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor
) -> Tensor:
    """On other devices than a CPU, looking at a setting would wait, so it only marks its row."""
    is_bad = logits.isnan().any(-1) | ~logits.isfinite().any(-1)
    in_range = (
        (temperature >= 0) & temperature.isfinite(),
        top_k >= -1,
        *((share >= 0) & (share <= 1) for share in (top_p, min_p)),
    )
    for name, is_valid in zip(RANGES, in_range, strict=True):
        if is_valid.is_cpu and not is_valid.all():
            raise out_of_range(name)
        is_bad = is_bad | ~is_valid
    return is_bad


def out_of_range(name: str) -> ArgumentError:
    return ArgumentError(f"{name} must be {RANGES[name]} in every row")
