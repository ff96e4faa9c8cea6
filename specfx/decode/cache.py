"""A preallocated key/value cache. Rolling back is lowering a length."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from specfx import dynamo
from specfx.ir.errors import ArgumentError

# Sizes are rounded up so that requests of similar length reuse the kernels' plans.
_SLOT_MULTIPLE = 1024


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
    """Each layer's keys and values are [heads, slots, features]; each row owns a run of slots.

    Slots past a row's length are never read, so they are neither cleared nor, until used, resident.
    """

    @torch.inference_mode()
    def __init__(
        self, layers: list[LayerShape], capacities: list[int], device: torch.device
    ) -> None:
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

        self.keys = [allocate(layer, layer.key_features) for layer in layers]
        self.values = [allocate(layer, layer.value_features) for layer in layers]
        self.starts = torch.tensor(starts, dtype=torch.int64, device=device)
        self.lengths = torch.zeros_like(self.starts)

    @torch.inference_mode()
    def append(self, rows: list[int], counts: list[int]) -> tuple[Tensor, Tensor]:
        """Lengthen `rows`, and return each new token's row start and position."""
        owners = [row for row, count in zip(rows, counts, strict=True) for _ in range(count)]
        offsets = [offset for count in counts for offset in range(count)]
        index = self.lengths.new_tensor(owners)
        positions = self.lengths[index] + self.lengths.new_tensor(offsets)
        self.lengths.index_add_(0, index, torch.ones_like(index))
        return self.starts[index], positions

    @torch.inference_mode()
    def roll_back(self, rows: list[int], lengths: list[int]) -> None:
        self.lengths[rows] = self.lengths.new_tensor(lengths)
