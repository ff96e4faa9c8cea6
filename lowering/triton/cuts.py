"""Each row's cut under top-k, top-p and min-p, without sorting and without waiting for the device.

A row is split into parts, each a program's. A survey notes the maxima of 1,024 groups of tokens.
Those give a floor below which no token can be kept, and the tokens above it go on a shortlist.
One program then finds the cut in that. Under top-p alone, most of a flat row lies above the floor.
So the parts first weigh what ranks ahead of some pivots, and list only what lies between two.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from specfx.ir.ops.definition import accumulation_dtype
from specfx.lowering.triton.elements import INF, LAST, Strided, at, begin
from specfx.lowering.triton.launching import blocks, chip_of, launch, power_of_two
from specfx.lowering.triton.selection import (
    cut_at,
    enclosing,
    is_ahead,
    is_between,
    weight_within,
    weights,
    weights_ahead,
)

TILE = tl.constexpr(1024)
_GROUPS = TILE
_PIVOTS = tl.constexpr(32)
_WEIGHED_AT_ONCE = tl.constexpr(256)  # a token for each thread, which keeps a sum for every pivot
_BISECTIONS = tl.constexpr(10)
_PARTS = (8, 32, 128)  # few choices, since each is compiled


@dataclass(frozen=True)
class Cuts:
    bounds: Tensor  # [rows, 2]: the best logit, which is NaN in a bad row, and the cut's
    tallies: Tensor  # [rows, 3]: the shortlist's length, the cut's order, and a spare zero
    parts: int


@triton.jit
def own_span(size: tl.tensor, PARTS: tl.constexpr) -> tl.tuple:
    span = ((size - 1) // (PARTS * TILE) + 1) * TILE
    start = tl.program_id(1).to(tl.int64) * span
    # Unrolling takes a loop's length as unsigned: one that ends before it starts would run a tile.
    return start, tl.maximum(start, tl.minimum(start + span, size))


@triton.jit
def logits_at(logits: Strided, ids: tl.tensor, end: tl.tensor) -> tl.tensor:
    values = tl.load(at(logits, (tl.program_id(0), ids)), ids < end)
    if values.dtype != tl.float64:
        values = values.to(tl.float32)
    return tl.where(ids < end, values, -INF)


@triton.jit
def order_of(ids: tl.tensor, size: tl.tensor, FAVOURS_HIGH_IDS: tl.constexpr) -> tl.tensor:
    return (size - 1 - ids if FAVOURS_HIGH_IDS else ids).to(tl.int32)


@triton.jit
def _survey(
    logits: Strided,
    maxima: Strided,
    notes: Strided,
    tallies: Strided,
    size: tl.tensor,
    PARTS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """A part's first note is 2 if it has a NaN, and else whether it has a finite logit."""
    begin(OVERLAPS)
    row, part = tl.program_id(0), tl.program_id(1)
    start, end = own_span(size, PARTS)
    best, health = tl.full([TILE], -INF, maxima[0].dtype.element_ty), tl.zeros([TILE], tl.int32)
    for offset in tl.range(start, end, TILE, loop_unroll_factor=2):
        values = logits_at(logits, offset + tl.arange(0, TILE), end)
        best = tl.where(values > best, values, best)
        health = tl.maximum(health, tl.where(values == values, tl.abs(values) < INF, 2))
    groups: tl.constexpr = _GROUPS // PARTS
    best = tl.max(tl.reshape(best, [PARTS, groups]), 0)
    tl.store(at(maxima, (row, part * groups + tl.arange(0, groups))), best)
    tl.store(at(notes, (row, 0, part)), tl.max(health))
    tl.store(at(tallies, (row, tl.arange(0, 4))), 0, (tl.arange(0, 4) < 3) & (part == 0))


@triton.jit
def _surveyed(
    settings: tl.tuple, maxima: Strided, notes: Strided, size: tl.tensor, PARTS: tl.constexpr
) -> tl.tuple:
    """The row's maxima, whether it is sound, and its settings, with a top-k of 0 for none."""
    row = tl.program_id(0)
    temperature, top_k = tl.load(at(settings[0], (row,))), tl.load(at(settings[1], (row,)))
    top_p, min_p = tl.load(at(settings[2], (row,))), tl.load(at(settings[3], (row,)))
    tops = tl.load(at(maxima, (row, tl.arange(0, _GROUPS))))
    is_sound = tl.max(tl.load(at(notes, (row, 0, tl.arange(0, PARTS))))) == 1
    is_sound &= (temperature >= 0) & (temperature < INF) & (top_k >= -1)
    is_sound &= (top_p >= 0) & (top_p <= 1) & (min_p >= 0) & (min_p <= 1)
    top_k = tl.where(temperature > 0, top_k, 1)
    top_k = tl.where((top_k > 0) & (top_k < size), top_k, 0)
    return tops, is_sound, tl.abs(temperature), top_k, top_p, min_p


@triton.jit
def _logit_of_weight(weight: tl.tensor, best: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.where(best == INF, best, best + temperature * tl.log(weight))


@triton.jit
def _reached_by(tops: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Nearly the highest value that `count` of `tops` reach."""
    is_finite = tl.abs(tops) < INF
    low, high = tl.min(tl.where(is_finite, tops, INF)), tl.max(tl.where(is_finite, tops, -INF))
    low = tl.where(tl.sum((tops >= low).to(tl.int32)) >= count, low, -INF)
    for _ in range(_BISECTIONS):
        middle = low / 2 + high / 2
        is_reached = tl.sum((tops >= middle).to(tl.int32)) >= count
        low, high = tl.where(is_reached, middle, low), tl.where(is_reached, high, middle)
    return low.to(tl.float64)


@triton.jit
def _floor_of_top_p(
    tops: tl.tensor, temperature: tl.tensor, top_p: tl.tensor, size: tl.tensor
) -> tl.tensor:
    """Lighter tokens hold less than 1 - top_p, even if all tokens are such."""
    best = tl.max(tops).to(tl.float64)
    least = 0.99 * (1 - top_p) * tl.sum(weights(tops, (best, 1 / temperature))) / size
    return _logit_of_weight(least, best, temperature)


@triton.jit
def _pivots(logits: Strided, size: tl.tensor, FAVOURS_HIGH_IDS: tl.constexpr) -> tl.tuple:
    ids = tl.arange(0, _PIVOTS).to(tl.int64) * size // _PIVOTS
    return logits_at(logits, ids, size), order_of(ids, size, FAVOURS_HIGH_IDS)


@triton.jit
def _weigh(
    logits: Strided,
    aheads: Strided,
    settings: tl.tuple,
    maxima: Strided,
    notes: Strided,
    size: tl.tensor,
    FAVOURS_HIGH_IDS: tl.constexpr,
    PARTS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Under top-p alone, a part's second note is its weight. `aheads` is NaN below the floor."""
    begin(OVERLAPS)
    row, part = tl.program_id(0), tl.program_id(1)
    tops, is_sound, temperature, top_k, top_p, _ = _surveyed(settings, maxima, notes, size, PARTS)
    if ~is_sound | (top_k > 0) | (top_p == 1):
        return
    scaling = (tl.max(tops).to(tl.float64), 1 / temperature)
    floor = _floor_of_top_p(tops, temperature, top_p, size)
    pivots = _pivots(logits, size, FAVOURS_HIGH_IDS)
    is_pivot = (pivots[0] >= floor) & (pivots[0] > -INF)
    has_pivots = tl.max(is_pivot.to(tl.int32)) > 0  # a peaked row has none
    total = tl.zeros([1, _WEIGHED_AT_ONCE], tl.float64)
    ahead = tl.zeros([_PIVOTS, _WEIGHED_AT_ONCE], tl.float64)
    start, end = own_span(size, PARTS)
    for offset in range(start, end, _WEIGHED_AT_ONCE):
        ids = offset + tl.arange(0, _WEIGHED_AT_ONCE)[None, :]
        values = logits_at(logits, ids, end)
        total += weights(values, scaling)
        if has_pivots:
            tokens = (values, order_of(ids, size, FAVOURS_HIGH_IDS))
            ahead += weights_ahead(pivots, tokens, scaling)
    tl.store(at(notes, (row, 1, part)), tl.sum(total))
    totals = tl.where(is_pivot, tl.sum(ahead, 1), float("nan"))
    tl.store(at(aheads, (row, part, tl.arange(0, _PIVOTS))), totals)


@triton.jit
def _goal(top_p: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.maximum(top_p * total, 0.5)  # the best token weighs 1, and is always kept


@triton.jit
def _shortlist(
    logits: Strided,
    aheads: Strided,
    lists: tl.tuple,
    settings: tl.tuple,
    maxima: Strided,
    notes: Strided,
    tallies: Strided,
    size: tl.tensor,
    FAVOURS_HIGH_IDS: tl.constexpr,
    PARTS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Under top-p alone, a part's third note is the weight to keep of the listed tokens."""
    begin(OVERLAPS)
    row, part = tl.program_id(0), tl.program_id(1)
    tops, is_sound, temperature, top_k, top_p, _ = _surveyed(settings, maxima, notes, size, PARTS)
    if ~is_sound | (top_k == 0) & (top_p == 1):
        return
    if top_k > 0:
        floor = _reached_by(tops, top_k)
    else:
        floor = _floor_of_top_p(tops, temperature, top_p, size)
    parts, is_weighed = tl.arange(0, PARTS), top_k == 0
    goal = _goal(top_p, tl.sum(tl.load(at(notes, (row, 1, parts)), is_weighed, 0)))
    each = at(aheads, (row, parts[:, None], tl.arange(0, _PIVOTS)[None, :]))
    ahead = tl.sum(tl.load(each, is_weighed, float("nan")), 0)
    pivots = _pivots(logits, size, FAVOURS_HIGH_IDS)
    kept, dropped, passed = enclosing(pivots, ahead == ahead, ahead, goal)
    tl.store(at(notes, (row, 2, part)), goal - passed)

    start, end = own_span(size, PARTS)
    for offset in range(start, end, TILE):
        ids = offset + tl.arange(0, TILE)
        values, orders = logits_at(logits, ids, end), order_of(ids, size, FAVOURS_HIGH_IDS)
        is_listed = (
            (values >= floor) & (values > -INF) & is_between((values, orders), kept, dropped)
        )
        count = tl.sum(is_listed.to(tl.int32))
        if count > 0:
            first = tl.atomic_add(at(tallies, (row, 0)), count, sem="relaxed")
            index = (row, 0, first + tl.cumsum(is_listed.to(tl.int32)) - 1)
            tl.store(at(lists[0], index), values, is_listed)
            tl.store(at(lists[1], index), orders, is_listed)


@triton.jit
def _stricter(logit: tl.tensor, order: tl.tensor, other: tl.tuple) -> tl.tuple:
    is_stricter = is_ahead(other, (logit, order))
    return tl.where(is_stricter, other[0], logit), tl.where(is_stricter, other[1], order)


@triton.jit
def _find_cut(
    bounds: Strided,
    lists: tl.tuple,
    settings: tl.tuple,
    maxima: Strided,
    notes: Strided,
    tallies: Strided,
    size: tl.tensor,
    KEEPS_TIES: tl.constexpr,
    PARTS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    begin(OVERLAPS)
    row = tl.program_id(0)
    count = tl.load(at(tallies, (row, 0)))
    tops, is_sound, temperature, top_k, top_p, min_p = _surveyed(
        settings, maxima, notes, size, PARTS
    )
    scaling = (tl.max(tops).to(tl.float64), 1 / temperature)
    listed = (at(lists[0], (row, 0)), at(lists[1], (row, 0)))
    spare = (at(lists[0], (row, 1)), at(lists[1], (row, 1)))
    logit, order = tl.full((), -INF, tl.float64), tl.full((), LAST, tl.int32)
    if is_sound & (top_k > 0):
        cut = cut_at(listed, spare, count, top_k.to(tl.float64), None)
        logit, order = _stricter(logit, order, (cut[0], order if KEEPS_TIES else cut[1]))
    if is_sound & (top_p < 1):
        if top_k > 0:
            goal = _goal(top_p, weight_within(listed, count, (logit, order), scaling))
        else:
            goal = tl.load(at(notes, (row, 2, 0)))
        logit, order = _stricter(logit, order, cut_at(listed, spare, count, goal, scaling))
    if is_sound & (min_p > 0):
        least = _logit_of_weight(min_p, scaling[0], temperature)
        logit, order = _stricter(logit, order, (least, LAST))
    tl.store(at(bounds, (row, 0)), tl.where(is_sound, scaling[0], float("nan")))
    tl.store(at(bounds, (row, 1)), logit)
    tl.store(at(tallies, (row, 1)), order)


def parts_for(logits: Tensor) -> int:
    """Enough to fill the chip, however few the rows."""
    wanted = 8 * chip_of(logits.device).processors / len(logits)
    parts = next((parts for parts in _PARTS if parts >= wanted), _PARTS[-1])
    return min(parts, power_of_two(blocks(logits.shape[1], TILE.value)))


def find_cuts(
    logits: Tensor, settings: Sequence[Tensor], keeps_ties: bool, favours_high_ids: bool
) -> Cuts:
    """`settings` are temperature, top-k, top-p and min-p."""
    (rows, size), device, parts = logits.shape, logits.device, parts_for(logits)

    def table(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty((rows, *shape), dtype=dtype, device=device)

    cuts = Cuts(table(torch.float64, 2), table(torch.int32, 3), parts)
    wide = accumulation_dtype(logits.dtype)
    maxima, notes = table(wide, _GROUPS.value), table(torch.float64, 3, parts)
    aheads, survey = table(torch.float64, parts, _PIVOTS.value), (maxima, notes, cuts.tallies, size)
    shared = (table(wide, 2, size), table(torch.int32, 2, size)), settings, *survey
    grid, last = (rows, parts), (favours_high_ids, parts)
    launch(_survey, grid, logits, *survey, parts)
    launch(_weigh, grid, logits, aheads, settings, maxima, notes, size, *last, num_warps=8)
    launch(_shortlist, grid, logits, aheads, *shared, *last, num_warps=8)
    launch(_find_cut, (rows,), cuts.bounds, *shared, keeps_ties, parts, num_warps=8)
    return cuts
