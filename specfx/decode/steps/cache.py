"""A preallocated key/value cache. Rolling back is lowering a length."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from specfx.backend import dynamo
from specfx.errors import ArgumentError
from specfx.ir.devices import upload
from specfx.ir.ops import PAGE

# Sizes are rounded up so that requests of similar length reuse the kernels' plans.
_SLOT_MULTIPLE = 1024
# These devices' attention reads whole pages, and takes each sequence's length from the host.
PAGED_DEVICES = ("npu",)

Memory = tuple[list[Tensor], list[Tensor]]  # each layer's keys, and its values


@dataclass(frozen=True)
class LayerShape:
    heads: int
    key_features: int
    value_features: int
    dtype: torch.dtype

    @property
    def bytes_per_token(self) -> int:
        return self.heads * (self.key_features + self.value_features) * self.dtype.itemsize


class KVCache:
    """A batch's keys and values: [heads, slots, features] in each layer, a run of slots a row.

    No kernel reads a slot past a row's length, so those are not cleared, or resident until used.
    `starts` and `lengths` lie where attention reads them, which on a paged device is the host.
    The last of `spare`, the memory of dead caches, is taken if it fits, and the rest is freed.
    """

    @torch.inference_mode()
    def __init__(
        self,
        layers: list[LayerShape],
        capacities: list[int],
        device: torch.device,
        spare: list[Memory],
    ) -> None:
        is_paged = device.type in PAGED_DEVICES
        if is_paged:  # so that no page holds tokens of two rows
            capacities = [capacity + -capacity % PAGE for capacity in capacities]
        *starts, needed = accumulate(capacities, initial=0)
        slots = (needed // _SLOT_MULTIPLE + 1) * _SLOT_MULTIPLE

        def allocate(layer: LayerShape, features: int) -> Tensor:
            try:
                tensor = torch.empty(layer.heads, slots, features, dtype=layer.dtype, device=device)
            except RuntimeError as error:
                size = needed * sum(each.bytes_per_token for each in layers) / 1e9
                raise ArgumentError(
                    f"there is no memory for a cache of {needed} tokens ({size:.1f} GB); "
                    "lower max_new_tokens or max_batch_size"
                ) from error
            dynamo.mark_dynamic(tensor, [1])
            return tensor

        self.keys, self.values = (
            spare[-1] if spare and spare[-1][0][0].shape[1] >= slots else ([], [])
        )
        spare.clear()
        if not self.keys:
            self.keys = [allocate(layer, layer.key_features) for layer in layers]
            self.values = [allocate(layer, layer.value_features) for layer in layers]
        self.starts = upload(starts, torch.device("cpu") if is_paged else device)
        self.lengths = torch.zeros_like(self.starts)

    @torch.inference_mode()
    def append(self, rows: list[int], counts: list[int]) -> tuple[Tensor, Tensor]:
        """Lengthen `rows`, and return each new token's row start and position."""
        owners = [row for row, count in zip(rows, counts, strict=True) for _ in range(count)]
        offsets = [offset for count in counts for offset in range(count)]
        index, added = upload([owners, offsets], self.lengths.device)
        positions = self.lengths[index] + added
        self.lengths.index_add_(0, index, torch.ones_like(index))
        return self.starts[index], positions

    @torch.inference_mode()
    def roll_back(self, rows: list[int], lengths: list[int]) -> None:
        index, values = upload([rows, lengths], self.lengths.device)
        self.lengths.index_copy_(0, index, values)
