"""Attention over a cache, for the packed tokens of several sequences."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specfx.ir.ops.definition import (
    DTYPES,
    INDEX,
    MISFIT,
    Op,
    OpDef,
    accumulation_dtype,
    define,
    misfit,
    misfit_if,
)

CACHES = ("key_cache", "value_cache")
PLACES = ("starts", "positions", "first_slots", "reaches")
PAGE = 128  # the slots in a page of a cache, for a kernel that reads it by pages


class Reach(NamedTuple):
    """Which of its sequence's tokens a query sees, and where those lie. 0 sets no limit."""

    window: int = 0
    is_chunked: bool = False
    ring: int = 0

    def first_seen(self, position: Any) -> Any:
        """It may be negative."""
        if not self.window:
            return 0 * position
        return position - (position % self.window if self.is_chunked else self.window - 1)

    def slot(self, start: Any, position: Any) -> Any:
        return start + (position % self.ring if self.ring else position)


def _cached_attention(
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
    sinks: Tensor | None = None,
    is_chunked: bool = False,
    ring: int = 0,
    slopes: Tensor | None = None,
    chosen: Tensor | None = None,
) -> Tensor:
    """Write each token's key and value to the cache, then attend causally within its sequence.

    Query, key and value are [tokens, heads, features], with the tokens of all sequences packed
    together. The caches are [kv heads, slots, features]. Token `t` has slot
    `starts[t] + positions[t]` and sees the slots from `starts[t]` to its own, or the last `window`
    of them. If it `is_chunked`, a window starts at each multiple of its size. With a `ring`, a
    sequence has that many slots and goes round them. A `window`, `softcap` or `ring` of 0 is none.
    `sinks` gives each head one more score, which has no value. With `slopes`, as in ALiBi, a head's
    score falls by so much for each token of distance. With `chosen`, from `top_keys`, a token sees
    only the positions in its row, and has neither a window nor slopes.

    What a slot holds, even a NaN, has no effect on a token that does not see it. `starts` and
    `positions` may lie on the host.
    """
    reach, caches = Reach(window, is_chunked, ring), (key_cache, value_cache)
    _write(key, value, *caches, reach.slot(starts, positions))
    return _attend(query, *caches, starts, positions, scale, reach, softcap, sinks, slopes, chosen)


def _latent_attention(
    query: Tensor,
    key: Tensor,
    cache: Tensor,
    starts: Tensor,
    positions: Tensor,
    width: int,
    scale: float,
    window: int,
    softcap: float,
    sinks: Tensor | None = None,
    is_chunked: bool = False,
    ring: int = 0,
    slopes: Tensor | None = None,
    chosen: Tensor | None = None,
) -> Tensor:
    """As `cached_attention`, where a key's first `width` features are also its value."""
    scalars: Any = scale, window, softcap, sinks, is_chunked, ring, slopes, chosen
    operands = key, key[..., :width], cache, cache[..., :width], starts, positions
    return _cached_attention(query, *operands, *scalars)


def with_values(function: Op) -> Op:
    """Make what takes the operands of `cached_attention` by name take `latent_attention`'s."""

    def call(*given: Any, key: Tensor, cache: Tensor, width: int, **rest: Any) -> Any:
        caches = {"key_cache": cache, "value_cache": cache[..., :width]}
        return function(*given, key=key, value=key[..., :width], **caches, **rest)

    return call


def _block_attention(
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
    return _attend(query, key_cache, value_cache, first_slots, reaches, scale, Reach())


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
    reach: Reach,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    slopes: Tensor | None = None,
    chosen: Tensor | None = None,
) -> Tensor:
    wide = accumulation_dtype(query.dtype)
    grouped = query.to(wide).unflatten(1, (key_cache.shape[0], -1))
    out = query.new_empty((*query.shape[:2], value_cache.shape[-1]))
    runs, positions = runs_of(starts, positions), positions.to(query.device)
    for tokens, start, own in runs:
        first, end = max(0, reach.first_seen(min(own))), max(own) + 1
        seen = torch.arange(first, end, device=query.device)
        wraps = 0 < reach.ring < end
        slots = reach.slot(start, seen) if wraps else slice(start + first, start + end)
        keys, values = key_cache[:, slots].to(wide), value_cache[:, slots].to(wide)

        scores = torch.einsum("thgd,hsd->hgts", grouped[tokens], keys) * scale
        if softcap:
            scores = torch.tanh(scores / softcap) * softcap
        last = positions[tokens, None]
        hidden = (seen > last) | (seen < reach.first_seen(last))
        if slopes is not None:
            scores = scores + slopes.to(wide).view(*scores.shape[:2], 1, 1) * (seen - last)
        if chosen is not None:  # one more column takes the entries of -1
            picked = hidden.new_zeros((len(own), end + 1)).scatter_(1, chosen[tokens] + 1, True)
            hidden = hidden | ~picked[:, first + 1 :]
        scores = scores.masked_fill(hidden, -torch.inf)
        if sinks is not None:
            column = sinks.to(wide).view(*scores.shape[:2], 1, 1).expand(*scores.shape[:3], 1)
            scores = torch.cat([scores, column], -1)
        weights = scores.softmax(-1)[..., : len(seen)]
        out[tokens] = _mix(weights, values, hidden).flatten(1, 2)
    return out


def runs_of(starts: Tensor, positions: Tensor) -> Iterator[tuple[slice, int, list[int]]]:
    """Neighbouring tokens of one sequence: their rows, its first slot, and their positions."""
    places, done = zip(starts.tolist(), positions.tolist(), strict=True), 0
    for start, run in groupby(places, key=lambda place: place[0]):
        own = [position for _, position in run]
        yield slice(done, done := done + len(own)), start, own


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


def _fake(query: Tensor, value: Tensor, **_: Any) -> Tensor:
    return query.new_empty((*query.shape[:-1], value.shape[-1]))


def _check(
    query: Tensor, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, **rest: Any
) -> str | None:
    if any(tensor.ndim != 3 for tensor in (query, key, value, key_cache)):
        return MISFIT
    (queries, heads, depth), (cache_heads, slots, _) = query.shape, key_cache.shape
    tokens = key.shape[0] if "reaches" in rest else queries
    if (chosen := rest.get("chosen")) is not None:
        if rest["window"] or rest["ring"] or rest["slopes"] is not None:
            return "chosen keys go with neither a window nor slopes"
        if misfit(chosen, queries, chosen.shape[-1]):
            return MISFIT
    return misfit_if(cache_heads == 0, depth == 0) or misfit_if(
        misfit(key, tokens, cache_heads, depth),
        misfit(value, tokens, cache_heads, value.shape[-1]),
        misfit(key_cache, cache_heads, slots, depth),
        misfit(value_cache, cache_heads, slots, value.shape[-1]),
        *(misfit(rest[name], tokens) for name in ("starts", "positions")),
        *(misfit(rest.get(name), queries) for name in ("first_slots", "reaches")),
        *(misfit(rest.get(name), heads) for name in ("sinks", "slopes")),
        heads % cache_heads != 0,
    )


def slots_of(operands: Mapping[str, Any]) -> tuple[Any, ...]:
    """Pairs of either op's operands: the caches, where it writes, and what its queries see."""
    seen = PLACES[2:] if "reaches" in operands else PLACES[:2]
    return tuple((operands[a], operands[b]) for a, b in (CACHES, PLACES[:2], seen))


_DTYPES = {**dict.fromkeys((*PLACES, "chosen"), INDEX), "sinks": DTYPES, "slopes": DTYPES}
cached_attention, block_attention = (
    define(OpDef(each, _fake, _check, _DTYPES, mutates=CACHES, waits=True))
    for each in (_cached_attention, _block_attention)
)
latent_attention = define(
    OpDef(
        _latent_attention,
        lambda query, width, **_: query.new_empty((*query.shape[:-1], width)),
        with_values(_check),
        _DTYPES,
        mutates=("cache",),
        waits=True,
    )
)
