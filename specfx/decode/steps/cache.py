"""The state of a batch in all of a model's layers. Rolling back is lowering a length."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from specfx.backend import dynamo
from specfx.decode.steps.states import Blank, LayerState, Room, Slots
from specfx.errors import ArgumentError, SpecfxError
from specfx.ir.devices import upload
from specfx.ir.ops import PAGE

# Sizes are rounded up so that requests of similar length reuse the kernels' plans.
_SLOT_MULTIPLE = 1024
# These devices' attention reads whole pages, and takes each sequence's length from the host.
PAGED_DEVICES = ("npu",)

Memory = list[list[Tensor]]  # each layer's tensors


def rings_of(layers: Sequence[LayerState]) -> list[int]:
    """Each has a column of starts among a step's places, after those of the recurrent ops."""
    return sorted({layer.ring for layer in layers if isinstance(layer, Slots)})


def bytes_for(layers: Sequence[LayerState], capacities: list[int], drafts: int = 0) -> int:
    slots = {ring: _starts(capacities, ring)[-1] for ring in rings_of(layers)}
    room = Room(len(capacities), drafts, slots)
    return sum(blank.nbytes for layer in layers for blank in layer.blanks(room))


def _starts(capacities: list[int], ring: int) -> list[int]:
    """Each row's first slot, and then the end of the last row."""
    return [*accumulate((min(each, ring or each) for each in capacities), initial=0)]


class BatchCache:
    """It has room for `capacities[i]` tokens of row i, of which the last `drafts` may be undone.

    The last of `spare`, the memory of dead caches, is taken if it fits, and the rest is freed.
    """

    @torch.inference_mode()
    def __init__(
        self,
        layers: Sequence[LayerState],
        capacities: list[int],
        drafts: int,
        device: torch.device,
        spare: list[Memory],
    ) -> None:
        is_paged = device.type in PAGED_DEVICES
        if is_paged:  # so that no page holds tokens of two rows
            capacities = [capacity + -capacity % PAGE for capacity in capacities]
        self.starts = {ring: _starts(capacities, ring) for ring in rings_of(layers)}
        self.lengths, self._settled = [0] * len(capacities), [0] * len(capacities)
        self._drafts = drafts
        self._undoes_any_token = all(layer.undoes_any_token for layer in layers)
        self._places_device = torch.device("cpu") if is_paged else device

        slots = {
            ring: (starts[-1] // _SLOT_MULTIPLE + 1) * _SLOT_MULTIPLE
            for ring, starts in self.starts.items()
        }
        blanks = [layer.blanks(Room(len(capacities), drafts, slots)) for layer in layers]
        self.memory = spare[-1] if spare and _fit(blanks, spare[-1]) else []
        spare.clear()
        try:
            self.memory = self.memory or [[_allocate(b, device) for b in own] for own in blanks]
        except RuntimeError as error:
            size = bytes_for(layers, capacities, drafts) / 1e9
            raise ArgumentError(
                f"there is no memory for a cache of {sum(capacities)} tokens ({size:.1f} GB); "
                "lower max_new_tokens or max_batch_size"
            ) from error

    def append(self, rows: list[int], counts: list[int], drafts: Sequence[int] = ()) -> Tensor:
        """Lengthen `rows`, and return each new token's places: the ops' own, then its row's starts.

        The last `drafts[i]` new tokens of `rows[i]` may be undone. Any other token settles all
        before it.
        """
        places: list[tuple[int, ...]] = []
        for row, count, unsettled in zip(rows, counts, drafts or [0] * len(rows), strict=True):
            first, base = self.lengths[row], self._settled[row]
            end = self.lengths[row] = first + count
            settled = self._settled[row] = end - unsettled if count > unsettled else base
            if end - settled > self._drafts and not self._undoes_any_token:
                raise SpecfxError(f"this cache has room for only {self._drafts} draft tokens")
            starts = [each[row] for each in self.starts.values()]
            places += (
                (row, at, base if at == first else min(at, settled), settled, *starts)
                for at in range(first, end)
            )
        return upload(places, self._places_device)

    def places_of_last(self, rows: list[int]) -> Tensor:
        """As `append` gave them, for a step that only attends."""
        last = [(row, *[self.lengths[row] - 1] * 3) for row in rows]
        places = [(*own, *(starts[own[0]] for starts in self.starts.values())) for own in last]
        return upload(places, self._places_device)

    def roll_back(self, rows: list[int], lengths: list[int]) -> None:
        for row, length in zip(rows, lengths, strict=True):
            if 0 < length < self._settled[row] and not self._undoes_any_token:
                raise SpecfxError("a recurrent layer cannot undo a token that was not a draft")
            self.lengths[row], self._settled[row] = length, min(length, self._settled[row])


def _fit(blanks: list[list[Blank]], memory: Memory) -> bool:
    return all(all(map(Blank.fits_in, *pair)) for pair in zip(blanks, memory, strict=True))


def _allocate(blank: Blank, device: torch.device) -> Tensor:
    tensor = torch.empty(blank.shape, dtype=blank.dtype, device=device)
    dynamo.mark_dynamic(tensor, [*blank.dynamic])
    return tensor
