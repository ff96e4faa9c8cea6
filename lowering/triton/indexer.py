"""A sparse indexer. A kernel scores the keys, and the vendor's sort picks among them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specfx.ir.ops.indexer import best_positions
from specfx.lowering.triton.elements import Strided, add_product, at, begin, read
from specfx.lowering.triton.launching import blocks, launch, power_of_two
from specfx.lowering.triton.rope import is_in_cache, store_step

_KEYS = 64
_MOST_SCORES = 1 << 25  # at a time, since a long prompt's would outgrow the cache itself


@triton.jit
def _score_keys(
    query: Strided,
    weights: Strided,
    cache: Strided,
    places: tl.tuple,
    scores: Strided,
    slots: tl.tensor,
    SIZES: tl.constexpr,
    HEADS: tl.constexpr,
    DEPTH: tl.constexpr,
    KEYS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    begin(OVERLAPS)
    token, seen = tl.program_id(1), tl.program_id(0) * KEYS + tl.arange(0, KEYS)
    start, position = tl.load(at(places[0], (token,))), tl.load(at(places[1], (token,)))
    if (tl.min(seen) <= position) & is_in_cache(start, position, slots, 0):
        heads, depth = tl.arange(0, HEADS)[:, None], tl.arange(0, DEPTH)[None, :]
        is_head, is_depth, is_seen = heads < SIZES[0], depth < SIZES[1], seen <= position
        queries = tl.load(at(query, (token, heads, depth)), is_head & is_depth, 0.0)
        slot = start + seen[:, None]
        keys = tl.load(at(cache, (0, slot, depth)), is_seen[:, None] & is_depth, 0.0)
        products = add_product(tl.zeros([HEADS, KEYS], tl.float32), queries, keys.T)
        terms = read(weights, (token, heads), is_head) * tl.where(products < 0, 0.0, products)
        tl.store(at(scores, (token, seen)), tl.sum(tl.where(is_head, terms, 0.0), 0), is_seen)


def top_keys(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    cache: Tensor,
    starts: Tensor,
    positions: Tensor,
    budget: int,
) -> Tensor:
    """No size depends on a sequence's length, so a step can be replayed."""
    store_step((key, key, key), (), (cache, cache), (starts, positions), 0)
    (tokens, heads, depth), slots = query.shape, cache.shape[1]
    chosen = query.new_empty((tokens, budget), dtype=torch.int64)
    at_a_time = max(1, _MOST_SCORES // slots)
    for first in range(0, tokens, at_a_time):
        own = slice(first, first + at_a_time)
        scores = query.new_empty((len(query[own]), slots), dtype=torch.float32)
        launch(
            _score_keys,
            (blocks(slots, _KEYS), len(scores)),
            *(query[own], weights[own], cache, (starts[own], positions[own]), scores, slots),
            SIZES=(heads, depth),
            HEADS=power_of_two(heads, 16),
            DEPTH=power_of_two(depth, 16),
            KEYS=_KEYS,
        )
        chosen[own] = best_positions(scores, positions[own], budget)
    return chosen
