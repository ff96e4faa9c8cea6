"""Where a running total along the ranking reaches a goal, in an unsorted list, by one program.

A token ranks by its logit, and among equals by its order. A cut is the logit and the order of
the last token that is kept. A list is a row of logits and a row of orders.
"""

import triton
import triton.language as tl

from specfx.lowering.triton.elements import INF, LAST

_PIVOTS = tl.constexpr(16)
_SWEEP = tl.constexpr(1024)
_ALL_PAIRS = tl.constexpr(128)


@triton.jit
def is_ahead(token: tl.tuple, other: tl.tuple) -> tl.tensor:
    return (token[0] > other[0]) | ((token[0] == other[0]) & (token[1] < other[1]))


@triton.jit
def gaps(logits: tl.tensor, scaling: tl.tuple) -> tl.tensor:
    """How far below the best a scaled logit lies. `scaling` is the best, and 1 / temperature."""
    wide = logits.to(tl.float64)
    return tl.where(wide == scaling[0], 0.0, (scaling[0] - wide) * scaling[1])


@triton.jit
def weights(logits: tl.tensor, scaling: tl.tuple) -> tl.tensor:
    """Without a scaling every token weighs 1, so that totals are counts."""
    if scaling is None:
        return tl.full(logits.shape, 1, tl.int32)
    else:
        return tl.exp(-gaps(logits, scaling))


@triton.jit
def _entries(listed: tl.tuple, places: tl.tensor, mask: tl.tensor) -> tl.tuple:
    return tl.load(listed[0] + places, mask, -INF), tl.load(listed[1] + places, mask, LAST)


@triton.jit
def weight_within(
    listed: tl.tuple, count: tl.tensor, cut: tl.tuple, scaling: tl.tuple
) -> tl.tensor:
    total = tl.zeros((), tl.float64)
    for offset in range(0, count, _SWEEP):
        places = offset + tl.arange(0, _SWEEP)
        tokens = _entries(listed, places, places < count)
        total += tl.sum(tl.where(is_ahead(cut, tokens), 0.0, weights(tokens[0], scaling)))
    return total


@triton.jit
def weights_ahead(pivots: tl.tuple, tokens: tl.tuple, scaling: tl.tuple) -> tl.tensor:
    """For each pivot, a row of the weights of those `tokens`, [1, count], that rank ahead."""
    counts = is_ahead(tokens, (pivots[0][:, None], pivots[1][:, None]))
    return tl.where(counts, weights(tokens[0], scaling), 0)


@triton.jit
def enclosing(pivots: tl.tuple, is_pivot: tl.tensor, ahead: tl.tensor, goal: tl.tensor) -> tl.tuple:
    """The last pivot that is kept, the first that is dropped, and the former's total ahead."""
    logits, orders = pivots
    is_kept, is_dropped = is_pivot & (ahead < goal), is_pivot & (ahead >= goal)
    low = tl.min(tl.where(is_kept, logits, INF))
    high = tl.max(tl.where(is_dropped, logits, -INF))
    last_kept = (low, tl.max(tl.where(is_kept & (logits == low), orders, -1)))
    first_dropped = (high, tl.min(tl.where(is_dropped & (logits == high), orders, LAST)))
    return last_kept, first_dropped, tl.max(tl.where(is_kept, ahead, 0.0))


@triton.jit
def is_between(tokens: tl.tuple, first: tl.tuple, end: tl.tuple) -> tl.tensor:
    return ~is_ahead(tokens, first) & is_ahead(tokens, end)


@triton.jit
def _bracket(
    listed: tl.tuple,
    count: tl.tensor,
    goal: tl.tensor,
    scaling: tl.tuple,
    PIVOTS: tl.constexpr,
    SWEEP: tl.constexpr,
) -> tl.tuple:
    """What `enclosing` gives for evenly spaced entries."""
    picks = tl.arange(0, PIVOTS)
    pivots = _entries(listed, picks * tl.maximum(1, count // PIVOTS), picks < count)
    ahead = tl.zeros([PIVOTS], tl.float64)
    for offset in range(0, count, SWEEP):
        places = offset + tl.arange(0, SWEEP)[None, :]
        tokens = _entries(listed, places, places < count)
        ahead += tl.sum(weights_ahead(pivots, tokens, scaling), 1)
    return enclosing(pivots, picks < count, ahead, goal)


@triton.jit
def cut_at(
    listed: tl.tuple, spare: tl.tuple, count: tl.tensor, goal: tl.tensor, scaling: tl.tuple
) -> tl.tuple:
    """The last token with a total below `goal` ahead of it. `listed` is left as it is.

    Each round keeps, in `spare`, only the tokens between the two pivots that enclose the cut.
    """
    logits, orders = listed
    while count > _ALL_PAIRS:
        first, end, ahead = _bracket((logits, orders), count, goal, scaling, _PIVOTS, _SWEEP)
        left = 0
        for offset in range(0, count, _SWEEP):
            places = offset + tl.arange(0, _SWEEP)
            tokens = _entries((logits, orders), places, places < count)
            stays = is_between(tokens, first, end)
            targets = left + tl.cumsum(stays.to(tl.int32)) - 1
            left += tl.sum(stays.to(tl.int32))
            tl.debug_barrier()  # from the second round on, the list is compacted in place
            tl.store(spare[0] + targets, tokens[0], stays)
            tl.store(spare[1] + targets, tokens[1], stays)
        tl.debug_barrier()
        logits, orders = spare
        count, goal = left, goal - ahead
    cut, _, _ = _bracket((logits, orders), count, goal, scaling, _ALL_PAIRS, _ALL_PAIRS)
    return cut
