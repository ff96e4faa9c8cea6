"""A sparse indexer, which picks the keys that each token attends to."""

from typing import Any

import torch
from torch import Tensor

from specfx.ir.ops.attention import runs_of
from specfx.ir.ops.definition import (
    DTYPES,
    INDEX,
    MISFIT,
    OpDef,
    accumulation_dtype,
    define,
    misfit,
    misfit_if,
)


def _top_keys(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    cache: Tensor,
    starts: Tensor,
    positions: Tensor,
    budget: int,
) -> Tensor:
    """Write each token's key to the cache, then pick the `budget` best that it may see.

    The operands are those of `cached_attention` with one key head, and `weights` of
    [tokens, heads]. A key's score is the weighted sum of the heads' products with it, each at
    least 0. Among equal scores the earlier wins, and a NaN loses. The result has each token's
    positions in rising order, and then -1.
    """
    slots, wide = (starts + positions).to(cache.device), accumulation_dtype(query.dtype)
    cache.index_copy_(1, slots, key.transpose(0, 1).to(cache.dtype))
    chosen = query.new_empty((len(query), budget), dtype=torch.int64)
    for tokens, start, own in runs_of(starts, positions):
        products = query[tokens].to(wide) @ cache[0, start : start + max(own) + 1].to(wide).T
        scores = torch.einsum("th,ths->ts", weights[tokens].to(wide), products.relu())
        chosen[tokens] = best_positions(scores, positions[tokens].to(query.device), budget)
    return chosen


def best_positions(scores: Tensor, positions: Tensor, budget: int) -> Tensor:
    """The result of `top_keys`, from a score for each position. Those past a token's may be any."""
    count, last = scores.shape[1], positions[:, None]
    is_out = (torch.arange(count, device=scores.device) > last) | scores.isnan()
    ranking = scores.masked_fill(is_out, -torch.inf).argsort(dim=1, descending=True, stable=True)
    best = ranking[:, :budget].sort().values
    return torch.constant_pad_nd(best.masked_fill(best > last, -1), (0, budget - best.shape[1]), -1)


def _check(query: Tensor, key: Tensor, cache: Tensor, budget: int, **rest: Any) -> str | None:
    if query.ndim != 3 or cache.ndim != 3 or budget < 1:
        return MISFIT
    tokens, heads, depth = query.shape
    return misfit_if(
        heads == 0,
        depth == 0,
        misfit(key, tokens, 1, depth),
        misfit(cache, 1, cache.shape[1], depth),
        misfit(rest["weights"], tokens, heads),
        *(misfit(rest[name], tokens) for name in ("starts", "positions")),
    )


top_keys = define(
    OpDef(
        _top_keys,
        lambda query, budget, **_: query.new_empty((query.shape[0], budget), dtype=torch.int64),
        _check,
        {"weights": DTYPES, "starts": INDEX, "positions": INDEX},
        mutates=("cache",),
        waits=True,
    )
)
