"""Attention over a serving engine's cache, whose sequences lie in pages of their own."""

from typing import Any

import torch
from torch import Tensor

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


def halves_of(pages: Tensor) -> tuple[Tensor, Tensor]:
    """A head's part of a page holds keys as [features, slots], then values as [slots, features]."""
    keys, values = pages.flatten(2).chunk(2, -1)
    slots = pages.shape[2]
    return keys.unflatten(2, (-1, slots)), values.unflatten(2, (slots, -1))


def _paged_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    pages: Tensor,
    slots: Tensor,
    places: Tensor,
    table: Tensor,
    scale: float,
    window: int,
    softcap: float,
    sinks: Tensor | None,
) -> Tensor:
    """Write each token's key and value to its slot, then attend within its sequence.

    The pages are [pages, kv heads, slots, 2 * features], as `halves_of` reads them, and a row of
    `table` lists a sequence's pages. A row of `places` has a token's row of the table, its
    position, and the end of the positions that it sees. A `window` holds on both sides of the
    position. Tokens past the end of `slots`, or with a negative slot, write nothing. Those past the
    end of `places` give zeros. The other operands are those of `cached_attention`.
    """
    (keys, values), size = halves_of(pages), pages.shape[2]
    if key is not None and value is not None:
        (tokens,) = torch.where(slots[: len(key)] >= 0)
        page, slot = slots[tokens] // size, slots[tokens] % size
        keys[page, :, :, slot], values[page, :, slot] = key[tokens], value[tokens]

    out, wide = query.new_zeros(query.shape), accumulation_dtype(query.dtype)
    grouped = query.to(wide).unflatten(1, (pages.shape[1], -1))
    for token, (row, position, end) in enumerate(places[: len(query)].tolist()):
        reach = window or end + position
        seen = torch.arange(max(0, position - reach + 1), min(end, position + reach))
        page, slot = table[row, seen // size], seen % size
        scores = torch.einsum("hgd,shd->hgs", grouped[token], keys[page, :, :, slot].to(wide))
        scores = torch.tanh(scores * scale / softcap) * softcap if softcap else scores * scale
        if sinks is not None:
            scores = torch.cat([scores, sinks.to(wide).view(*scores.shape[:2], 1)], -1)
        weights = scores.softmax(-1)[..., : len(seen)]
        mixed = torch.einsum("hgs,shd->hgd", weights, values[page, :, slot].to(wide))
        out[token] = mixed.flatten(0, 1)
    return out


def _check(
    query: Tensor, key: Any, value: Any, pages: Tensor, places: Tensor, **rest: Any
) -> str | None:
    if (query.ndim, pages.ndim, rest["slots"].ndim, rest["table"].ndim) != (3, 4, 1, 2):
        return MISFIT
    (tokens, heads, depth), (_, cache_heads, size, both) = query.shape, pages.shape
    return misfit_if(cache_heads == 0, size == 0, depth == 0) or misfit_if(
        both != 2 * depth,
        (key is None) != (value is None),
        *(misfit(each, tokens, cache_heads, depth) for each in (key, value)),
        misfit(places, places.shape[0], 3),
        misfit(rest["sinks"], heads),
        heads % cache_heads != 0,
    )


paged_attention = define(
    OpDef(
        _paged_attention,
        lambda query, **_: query.new_empty(query.shape),
        _check,
        {"slots": INDEX, "places": INDEX, "table": (torch.int32,), "sinks": DTYPES},
        mutates=("pages",),
        waits=True,
    )
)
