"""The attention of a model's own decoding step, over a cache that is the model's own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from specfx.ir.ops.definition import MISFIT, OpDef, define, misfit, misfit_if


def _masked_attention(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    """One token of each sequence attends to the slots where its row of `mask` is true.

    The query is [sequences, heads, features], keys and values are [sequences, kv heads, slots,
    features], and the mask is [sequences, slots]. A token that sees nothing gives zeros.
    """
    grouped = query.unflatten(1, (keys.shape[1], -1))
    seen = None if mask is None else mask[:, None, None]
    out = F.scaled_dot_product_attention(grouped, keys, values, seen, scale=scale)
    return out.flatten(1, 2).contiguous()


def _check(query: Tensor, keys: Tensor, values: Tensor, mask: Any, **_: Any) -> str | None:
    if (query.ndim, keys.ndim, values.ndim) != (3, 4, 4):
        return MISFIT
    (rows, heads, depth), (cache_heads, slots, width) = query.shape, values.shape[1:]
    return misfit_if(cache_heads == 0, depth == 0) or misfit_if(
        misfit(keys, rows, cache_heads, slots, depth),
        misfit(values, rows, cache_heads, slots, width),
        misfit(mask, rows, slots),
        heads % cache_heads != 0,
    )


masked_attention = define(
    OpDef(
        _masked_attention,
        lambda query, values, **_: query.new_empty((*query.shape[:2], values.shape[-1])),
        _check,
        {"mask": (torch.bool,)},
    )
)
