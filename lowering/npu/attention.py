"""Attention over the cache, as one masked call of the vendor's kernel for all sequences.

The kernel's own ways to skip slots take lengths from the host, which a replayed step does not have.
So it also reads slots that the mask hides, and those must hold finite numbers.
"""

from typing import Any

import torch
from torch import Tensor

from specfx.ir.devices import MAX_REPLAYED_TOKENS
from specfx.lowering.npu import vendor

MAX_SLOTS_FOR_ONE_QUERY = 262_144
_ALIGNMENT = 128  # slots


class Sight:
    """The slots that each query of one step sees: from `first` to `last`, both included.

    A step that is too long to be replayed asks the device which part of the cache it needs.
    """

    def __init__(self, starts: Tensor, reaches: Tensor, window: int) -> None:
        self._last = starts + reaches
        self._first = torch.maximum(starts, self._last - (window - 1)) if window else starts
        self._begin, self._end = 0, None
        self._mask: Tensor | None = None
        if starts.shape[0] > MAX_REPLAYED_TOKENS:
            begin, last = torch.stack([self._first.min(), self._last.max()]).tolist()
            self._begin, self._end = begin, begin + ((last - begin) // _ALIGNMENT + 1) * _ALIGNMENT

    def slots_of(self, cache: Tensor) -> Tensor:
        part = cache if self._end is None else cache[:, self._begin : self._end]
        return part.contiguous()[None]

    def rows_of(self, x: Tensor, slots: Tensor) -> Tensor:
        """`x` has a row for each query. Past its limit for a single one, the kernel gets two."""
        is_doubled = slots.shape[2] > MAX_SLOTS_FOR_ONE_QUERY and x.shape[0] == 1
        return torch.cat([x, x]) if is_doubled else x

    def mask(self, slots: Tensor) -> Tensor:
        """True hides."""
        if self._mask is None or self._mask.shape[-1] != slots.shape[2]:
            places = torch.arange(self._begin, self._begin + slots.shape[2], device=slots.device)
            hidden = (places < self._first[:, None]) | (places > self._last[:, None])
            self._mask = self.rows_of(hidden, slots)[None, None]
        return self._mask


def places_in_cache(starts: Tensor, positions: Tensor, heads: int) -> Tensor:
    """[tokens, heads, 2]: the head and the slot of each new key."""
    own = torch.arange(heads, device=starts.device), (starts + positions)[:, None]
    return torch.stack(torch.broadcast_tensors(*own), -1)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    places: Tensor,
    sight: Any,
    scale: float,
) -> Tensor:
    vendor.scatter_nd_update_(key_cache, places, key)
    vendor.scatter_nd_update_(value_cache, places, value)
    keys, values = sight.slots_of(key_cache), sight.slots_of(value_cache)
    attended: Tensor = vendor.fused_infer_attention_score(
        sight.rows_of(query, keys).transpose(0, 1).contiguous()[None],
        keys,
        values,
        atten_mask=sight.mask(keys),
        num_heads=query.shape[1],
        num_key_value_heads=key.shape[1],
        scale=scale,
        input_layout="BNSD",
    )[0]
    return attended[0].narrow(1, 0, query.size(0)).transpose(0, 1).contiguous()
