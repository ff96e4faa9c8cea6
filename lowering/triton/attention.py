"""Attention over the cache. No launch depends on a sequence's length, so a step can be replayed.

A program takes one key head, for all its query heads and a run of one sequence's tokens, so drafts
share the reading of the cache. In a small step, blocks of the context are dealt out in turn to
several programs. Which one gets a block depends on its position alone.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from specfx.ir import ops
from specfx.ir.devices import MAX_REPLAYED_TOKENS
from specfx.ir.ops.attention import Reach
from specfx.lowering.triton import flash
from specfx.lowering.triton.elements import (
    INF,
    LAST,
    Strided,
    add_product,
    at,
    begin,
    narrowed,
    read,
    write,
)
from specfx.lowering.triton.launching import Chip, blocks, chip_of, constants, launch, power_of_two
from specfx.lowering.triton.rope import is_in_cache, slot_of, store_step

_LOG2_E = tl.constexpr(math.log2(math.e))
_SMALL_STEP = 16  # tokens; all such steps are tiled alike, and so give a token the same bits


_WIDEST = 256  # features in a head; beyond it, a tile holds 16 queries and 16 keys


class Tiling(NamedTuple):
    group: int  # query heads in a program
    rows: int  # of queries: tokens times heads
    keys: int
    splits: int
    warps: int
    stages: int


def _padded(depth: int, width: int) -> tuple[int, int, int]:
    """Of a key, of a value, and of the end of a key, such as a latent's, that is a tile apart."""
    main = power_of_two(depth, 16)
    if main > max(depth, 2 * _WIDEST):
        return main // 2, power_of_two(width, 16), power_of_two(depth - main // 2, 16)
    return main, power_of_two(width, 16), 0


def tiling_for(chip: Chip, query: Tensor, key_heads: int, width: int) -> Tiling:
    (tokens, heads, depth), group = query.shape, query.shape[1] // key_heads
    row_bytes = sum(_padded(depth, width)) * query.itemsize
    is_wide = row_bytes > 512 or query.itemsize > 2
    is_a_prompt = tokens > MAX_REPLAYED_TOKENS and not is_wide  # which is bound by arithmetic
    rows, keys = (16, 32) if is_wide else (32 if tokens <= _SMALL_STEP else 64 << is_a_prompt, 64)
    if max(depth, width) > _WIDEST:
        group, keys = max(size for size in range(1, rows + 1) if group % size == 0), 16
    rows = power_of_two(group, rows)
    programs = heads // group * blocks(tokens, _SMALL_STEP)
    splits = min(32, power_of_two(2 * chip.processors // programs + 1) // 2) or 1
    stages = chip.stages(3, keys * row_bytes, rows * row_bytes)
    return Tiling(group, rows, keys, splits, 4 << is_a_prompt, stages)


@triton.jit
def _first_seen(positions: tl.tensor, REACH: tl.constexpr) -> tl.tensor:
    """REACH is a window, whether that is a chunk, and a ring."""
    return positions - positions % REACH[0] if REACH[1] else positions + 1 - REACH[0]


@triton.jit
def _sweep(
    rows: tl.tuple,
    context: tl.tuple,
    slopes: Strided,
    chosen: Strided,
    REACH: tl.constexpr,
    SOFTCAP: tl.constexpr,
    FEATURES: tl.constexpr,
    PADDED: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
    IS_WARY: tl.constexpr,
) -> tl.tuple:
    """Each row's best score, sum of weights and weighted sum, over one program's blocks.

    A weight of 0 does not hide a NaN or an infinity. So a wary sweep takes those out of a value,
    and makes its score NaN, which the mask does hide.
    """
    queries, query_ends, positions, scale, heads, token = rows
    caches, key_head, start, low, end, first_block = context
    ROWS: tl.constexpr = queries.shape[0]
    depth, width = tl.arange(0, PADDED[0])[None, :], tl.arange(0, PADDED[1])[None, :]
    is_depth, is_width = depth < FEATURES[0], width < FEATURES[1]
    best, weight = tl.full([ROWS], -INF, tl.float32), tl.zeros([ROWS], tl.float32)
    total = tl.zeros([ROWS, PADDED[1]], tl.float32)
    stages: tl.constexpr = 1 if IS_WARY else None
    for block in tl.range(first_block, tl.cdiv(end, KEYS), SPLITS, num_stages=stages):
        seen = block * KEYS + tl.arange(0, KEYS)
        is_there = (seen >= low) & (seen < end)
        if chosen is not None:
            seen = tl.load(at(chosen, (token, seen)), is_there, -1).to(tl.int32)
            is_there = (seen >= 0) & (seen <= tl.max(positions))
        slot, is_filled = slot_of(start, seen[:, None], REACH[2]), is_there[:, None]
        keys = tl.load(at(caches[0], (key_head, slot, depth)), is_filled & is_depth, 0.0)
        values = tl.load(at(caches[1], (key_head, slot, width)), is_filled & is_width, 0.0)
        scores = add_product(tl.zeros([ROWS, KEYS], tl.float32), queries, keys.T)
        if PADDED[2]:
            rest = PADDED[0] + tl.arange(0, PADDED[2])[None, :]
            is_rest = is_filled & (rest < FEATURES[0])
            key_ends = tl.load(at(caches[0], (key_head, slot, rest)), is_rest, 0.0)
            scores = add_product(scores, query_ends, key_ends.T)
        if SOFTCAP != 0:
            scores = (2 * tl.sigmoid(scores * (2 * scale / SOFTCAP)) - 1) * (SOFTCAP * _LOG2_E)
        else:
            scores *= scale * _LOG2_E
        if slopes is not None:
            slope = tl.load(at(slopes, (heads,))).to(tl.float32)[:, None] * _LOG2_E
            scores += slope * (seen[None, :] - positions[:, None])
        if IS_WARY:  # by a product with zeros, since a reduction would spill registers
            zeros = narrowed(tl.zeros([ROWS, PADDED[1]], tl.float32), values.dtype)
            scores += add_product(tl.zeros([ROWS, KEYS], tl.float32), zeros, values.T)
            wide = values.to(tl.float32)
            values = narrowed(tl.where(tl.abs(wide) < INF, wide, 0.0), values.dtype)
        is_visible = seen[None, :] <= positions[:, None]
        if chosen is not None:
            is_visible &= is_there[None, :]
        if REACH[0]:
            is_visible &= seen[None, :] >= _first_seen(positions, REACH)[:, None]
        scores = tl.where(is_visible, scores, -INF)
        new_best = tl.maximum(best, tl.max(scores, 1))
        shift = tl.where(new_best == -INF, 0.0, new_best)
        weights, decay = tl.exp2(scores - shift[:, None]), tl.exp2(best - shift)
        best, weight = new_best, weight * decay + tl.sum(weights, 1)
        total = add_product(total * decay[:, None], narrowed(weights, values.dtype), values)
    return best, weight, total


@triton.jit(do_not_specialize=["count"])
def _attend(
    query: Strided,
    caches: tl.tuple,
    places: tl.tuple,
    out: Strided,
    statistics: Strided,
    sinks: Strided,
    slopes: Strided,
    chosen: Strided,
    count: tl.tensor,
    slots: tl.tensor,
    scale: tl.tensor,
    REACH: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BUDGET: tl.constexpr,  # of chosen keys, which tokens do not share
    GROUP: tl.constexpr,
    PARTS: tl.constexpr,  # programs for each key head
    FEATURES: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
    MENDS: tl.constexpr,  # whether `out` is right already, but for its NaNs
    OVERLAPS: tl.constexpr,
) -> None:
    """There is a program for every token, but only those at the head of a run have work."""
    begin(OVERLAPS)
    run: tl.constexpr = 1 if BUDGET else ROWS // GROUP
    first = count - 1 - tl.program_id(0)  # in a prompt, the longest runs start first
    key_head, split = tl.program_id(1) // PARTS, tl.program_id(2)
    tokens = first + tl.arange(0, ROWS) // GROUP
    heads = tl.program_id(1) * GROUP + tl.arange(0, ROWS) % GROUP
    is_near = tokens < tl.minimum(count, (first // run + 1) * run)
    start = tl.load(at(places[0], (first,)))
    earlier_start = tl.load(at(places[0], (first - 1,)), first > 0)
    starts = tl.load(at(places[0], (tokens,)), is_near)
    positions = tl.load(at(places[1], (tokens,)), is_near)
    if (first % run != 0) & (earlier_start == start):
        return
    is_own = tokens < tl.min(tl.where(is_near & (starts == start), LAST, tokens))
    sees = is_own & is_in_cache(start, positions, slots, REACH[2])
    positions = tl.where(sees, positions, -1).to(tl.int32)
    low, end = 0, tl.max(positions) + 1
    if BUDGET:
        end = tl.minimum(end, BUDGET)
    if REACH[0]:
        low = tl.maximum(0, _first_seen(tl.min(tl.where(sees, positions, end)), REACH))

    depth, width = tl.arange(0, PADDED[0])[None, :], tl.arange(0, PADDED[1])[None, :]
    is_depth, is_width = depth < FEATURES[0], width < FEATURES[1]
    row = (tokens[:, None], heads[:, None])
    if MENDS:
        known = read(out, (row[0], row[1], width), is_own[:, None] & is_width)
        if tl.max((known != known).to(tl.int32)) == 0:
            return
    queries = tl.load(at(query, (row[0], row[1], depth)), is_own[:, None] & is_depth, 0.0)
    query_ends = queries
    if PADDED[2]:
        rest = PADDED[0] + tl.arange(0, PADDED[2])[None, :]
        is_rest = is_own[:, None] & (rest < FEATURES[0])
        query_ends = tl.load(at(query, (row[0], row[1], rest)), is_rest, 0.0)
    own_first = low // KEYS + (split + SPLITS - low // KEYS % SPLITS) % SPLITS
    rows = (queries, query_ends, positions, scale, heads, first)
    context = (caches, key_head, start, low, end, own_first)
    best, weight, total = _sweep(
        rows, context, slopes, chosen, REACH, SOFTCAP, FEATURES, PADDED, KEYS, SPLITS, False
    )
    # Looking for values that are not finite would slow every step, so that waits for a sign of one.
    if tl.max((total != total).to(tl.int32)) != 0:
        best, weight, total = _sweep(
            rows, context, slopes, chosen, REACH, SOFTCAP, FEATURES, PADDED, KEYS, SPLITS, True
        )

    mask = is_own[:, None] & is_width
    if SPLITS == 1:
        if sinks is not None:
            weight += tl.exp2(read(sinks, (heads,), is_own) * _LOG2_E - best)
        write(out, (row[0], row[1], width), total / weight[:, None], mask)
    else:
        write(out, (row[0], row[1], split, width), total, mask & (weight != 0)[:, None])
        write(statistics, (tokens, heads, 0, split), best, is_own)
        write(statistics, (tokens, heads, 1, split), weight, is_own)


@triton.jit
def _join_splits(
    totals: Strided,
    statistics: Strided,
    sinks: Strided,
    out: Strided,
    FEATURES: tl.constexpr,
    PADDED: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    begin(OVERLAPS)
    token, head = tl.program_id(0), tl.program_id(1)
    splits, width = tl.arange(0, SPLITS)[:, None], tl.arange(0, PADDED)[None, :]
    best = tl.load(at(statistics, (token, head, 0, splits)))
    weight = tl.load(at(statistics, (token, head, 1, splits)))
    total = tl.load(at(totals, (token, head, splits, width)), width < FEATURES)
    decay = tl.exp2(best - tl.max(best))
    # A split that saw nothing wrote no total.
    total = tl.sum(tl.where(weight != 0, total * decay, 0.0), 0, keep_dims=True)
    whole = tl.sum(weight * decay)
    if sinks is not None:
        whole += tl.exp2(tl.load(at(sinks, (head,))).to(tl.float32) * _LOG2_E - tl.max(best))
    write(out, (token, head, width), total / whole, width < FEATURES)


def attention(query: Tensor, key: Tensor, value: Tensor, scale: float, **rest: Any) -> Tensor:
    """An attention op, after `rope` of the query and the key if there are angles.

    A token whose slot is outside the cache writes nothing, and its result is NaN.
    """
    caches, places, seen = ops.slots_of(rest)
    sinks, slopes, chosen = map(rest.get, ("sinks", "slopes", "chosen"))
    window, is_chunked, ring = (rest.get(name, 0) for name in Reach._fields)
    if rest.get("cos") is not None:
        query = store_step((query, key, value), (rest["cos"], rest["sin"]), caches, places, ring)
    else:
        store_step((key, key, value), (), caches, places, ring)
    (tokens, heads, depth), (key_heads, slots, width) = query.shape, caches[1].shape
    out = totals = query.new_empty((tokens, heads, width))
    if not out.numel():
        return out
    tiling, statistics = tiling_for(chip_of(out.device), query, key_heads, width), None
    flashed = flash.attend(query, caches, rest.get("prompts", ()), scale, window)
    if flashed is not None:
        out, totals, tiling = flashed, flashed, tiling._replace(splits=1)
    elif tiling.splits > 1:
        totals = out.new_empty((tokens, heads, tiling.splits, width), dtype=torch.float32)
        statistics = totals.new_empty((tokens, heads, 2, tiling.splits))
    padded = constants(*_padded(depth, width))
    launch(
        _attend,
        (tokens, heads // tiling.group, tiling.splits),
        *(query, caches, seen, totals, statistics, sinks, slopes, chosen, tokens, slots, scale),
        REACH=constants(window if window < LAST.value else 0, is_chunked, ring),
        SOFTCAP=rest.get("softcap", 0.0),
        BUDGET=0 if chosen is None else chosen.shape[1],
        GROUP=tiling.group,
        PARTS=heads // key_heads // tiling.group,
        FEATURES=(depth, width),
        PADDED=padded,
        ROWS=tiling.rows,
        KEYS=tiling.keys,
        SPLITS=tiling.splits,
        MENDS=flashed is not None,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    if tiling.splits > 1:
        sizes = {"FEATURES": width, "PADDED": padded[1], "SPLITS": tiling.splits}
        launch(_join_splits, (tokens, heads), totals, statistics, sinks, out, **sizes)
    return out
