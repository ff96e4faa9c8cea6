"""The state of a batch in all of a model's layers. Rolling back is lowering a length."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specfx.backend.dynamo.sizes import mark_dynamic
from specfx.decode.steps.runs import Runs
from specfx.decode.steps.states import Blank, LayerState, Room, Slots
from specfx.errors import ArgumentError, SpecfxError
from specfx.ir.devices import reads_pages, upload

# A chat template may spell the end of a prompt otherwise once it has been answered.
MARKED_TOKENS = 8
_HEADROOM = 1.5

Memory = list[list[Tensor]]  # each layer's tensors


def rings_of(layers: Sequence[LayerState]) -> list[int]:
    """Each has a column of starts among a step's places, after those of the recurrent ops."""
    return sorted({layer.ring for layer in layers if isinstance(layer, Slots)})


def bytes_for(layers: Sequence[LayerState], lengths: list[int], drafts: int = 0) -> int:
    slots = {ring: sum(min(each, ring or each) for each in lengths) for ring in rings_of(layers)}
    return _bytes_of(layers, Room(len(lengths), drafts, slots))


def _bytes_of(layers: Sequence[LayerState], room: Room) -> int:
    return sum(blank.nbytes for layer in layers for blank in layer.blanks(room))


class Allocation:
    """Stands for a cache's tensors, until one of them is replaced."""


class _Mark(NamedTuple):
    """A row's recurrent states, once they had taken in so many tokens."""

    settled: int
    tensors: list[Tensor]


class BatchCache:
    """Its rows grow as tokens come, of which the last `drafts` may be undone.

    It starts with room for `lengths[i]` tokens of row i.
    """

    @torch.inference_mode()
    def __init__(
        self, layers: Sequence[LayerState], lengths: list[int], drafts: int, device: torch.device
    ) -> None:
        self._layers, self._drafts, self._device = layers, drafts, device
        self._places_device = torch.device("cpu") if reads_pages(device) else device
        self.is_recurrent = not all(layer.undoes_any_token for layer in layers)
        self.lengths, self._settled = Counter[int](), Counter[int]()
        self._farthest = Counter[int]()  # the most that a row has had, and so written over
        self._marks: dict[int, _Mark] = {}
        self._runs = {
            ring: Runs.packed(ring, dict(enumerate(lengths))) for ring in rings_of(layers)
        }
        self._rows = max(1, len(lengths))
        self.memory: Memory = [self._allocate(layer) for layer in layers]
        self.allocation = Allocation()

    def append(self, rows: list[int], counts: list[int], drafts: Sequence[int] = ()) -> Tensor:
        """Lengthen `rows`, and return each new token's places: the ops' own, then its row's starts.

        The last `drafts[i]` new tokens of `rows[i]` may be undone. Any other token settles all
        before it.
        """
        return upload(self.append_on_host(rows, counts, drafts), self._places_device)

    def append_on_host(
        self, rows: list[int], counts: list[int], drafts: Sequence[int] = ()
    ) -> list[tuple[int, ...]]:
        self.make_room({row: self.lengths[row] + n for row, n in zip(rows, counts, strict=True)})
        places: list[tuple[int, ...]] = []
        for row, count, unsettled in zip(rows, counts, drafts or [0] * len(rows), strict=True):
            first, base = self.lengths[row], self._settled[row]
            end = self.lengths[row] = first + count
            settled = self._settled[row] = end - unsettled if count > unsettled else base
            self._farthest[row] = max(self._farthest[row], end)
            if end - settled > self._drafts and self.is_recurrent:
                raise SpecfxError(f"this cache has room for only {self._drafts} draft tokens")
            if base < first and settled < end > base + 2 * self._drafts + 1 and self.is_recurrent:
                raise SpecfxError("this step would log its drafts over those that it replays")
            starts = self._starts(row)
            places += (
                (row, at, base if at == first else min(at, settled), settled, *starts)
                for at in range(first, end)
            )
        return places

    def make_room(self, lengths: Mapping[int, int]) -> None:
        """For these rows to grow so long. Any row may move, which outdates its places."""
        if max(lengths, default=0) >= self._rows:
            self._resize_rows(1 << max(lengths).bit_length())
        for ring, runs in self._runs.items():
            for row, length in lengths.items():
                if runs.holds(row, length):
                    continue
                if (place := runs.place_for(row, length)) is None:
                    held = self._held(ring)
                    wanted = {row: max(n, held.get(row, 0)) for row, n in lengths.items()}
                    self._repack(Runs.packed(ring, held | wanted, _HEADROOM))
                    break
                if place.start != runs.start(row):
                    self._move(ring, runs.start(row), place.start, self._held(ring).get(row, 0))
                runs.by_row[row] = place

    def places_of_last(self, rows: list[int]) -> Tensor:
        """As `append` gave them, for a step that only attends."""
        places = [(row, *[self.lengths[row] - 1] * 3, *self._starts(row)) for row in rows]
        return upload(places, self._places_device)

    def roll_back(self, rows: list[int], lengths: list[int]) -> None:
        for row, length in zip(rows, lengths, strict=True):
            if 0 < length < self._settled[row] and self.is_recurrent:
                raise SpecfxError("a recurrent layer cannot undo a token that was not a draft")
            self.lengths[row], self._settled[row] = length, min(length, self._settled[row])

    def drafts_before_a_mark(self, count: int) -> int:
        """How many of a prompt's last `count` tokens to append as drafts, for `mark` to serve."""
        return min(MARKED_TOKENS, self._drafts, count) if self.is_recurrent else 0

    @torch.inference_mode()
    def mark(self, row: int) -> None:
        """Copy a row's recurrent states, so that it can come back to them from any later token."""
        if self.is_recurrent:
            tensors = [tensor[row].clone() for tensor in self._recurrent_tensors()]
            self._marks[row] = _Mark(self._settled[row], tensors)

    def reach(self, row: int, length: int) -> int:
        """The most of a row's first `length` tokens from which a sequence can go on.

        A recurrent layer goes on from a settled token. A log could not hold both the drafts to
        replay and those of the next mark.
        """
        length, farthest = min(length, self.lengths[row]), self._farthest[row]
        if self.is_recurrent:
            mark = self._marks.get(row, _Mark(0, []))
            length = max(n for n in (0, mark.settled, self._settled[row]) if n <= length)
        rings = (
            each for each in self._layers if isinstance(each, Slots) and 0 < each.ring < farthest
        )
        return length if all(farthest - length < each.slack for each in rings) else 0

    @torch.inference_mode()
    def take_over(self, row: int, source: int, length: int) -> None:
        """Start `row` with `length` tokens of `source`, which may be itself. See `reach`."""
        is_from_the_mark = self.is_recurrent and 0 < length < self._settled[source]
        states = self._marks[source].tensors if is_from_the_mark else None
        if row != source or not length:
            self.free(row)
        if row != source and length:
            self._copy_slots(row, source, length)
            states = states or [tensor[source] for tensor in self._recurrent_tensors()]
        for tensor, state in zip(self._recurrent_tensors(), states or (), strict=False):
            tensor[row] = state
        self._marks.pop(row, None)
        self.lengths[row] = self._settled[row] = length

    def free(self, row: int) -> None:
        tables: list[dict[int, Any]] = [self.lengths, self._settled, self._farthest, self._marks]
        for table in (*tables, *(runs.by_row for runs in self._runs.values())):
            table.pop(row, None)

    def nbytes(self, once_shrunk: bool = False) -> int:
        room = self._room()
        if once_shrunk:
            slots = {ring: Runs.packed(ring, self._held(ring)).slots for ring in self._runs}
            room = Room(max(self.lengths, default=0) + 1, self._drafts, slots)
        marks = (tensor.nbytes for mark in self._marks.values() for tensor in mark.tensors)
        return _bytes_of(self._layers, room) + sum(marks)

    def shrink(self) -> None:
        """Give back the memory that holds no token."""
        for ring in self._runs:
            self._repack(Runs.packed(ring, self._held(ring)))
        self._resize_rows(max(self.lengths, default=0) + 1)

    def _starts(self, row: int) -> list[int]:
        return [runs.start(row) for runs in self._runs.values()]

    def _held(self, ring: int) -> dict[int, int]:
        """How many of each row's slots matter. Once it has gone round a ring, all do."""
        return {r: ring if 0 < ring < self._farthest[r] else n for r, n in self.lengths.items()}

    def _copy_slots(self, row: int, source: int, length: int) -> None:
        farthest = self._farthest[source]
        counts = {ring: ring if 0 < ring < farthest else length for ring in self._runs}
        self.make_room({row: max([length, *counts.values()])})
        for ring, runs in self._runs.items():
            self._move(ring, runs.start(source), runs.start(row), counts[ring])
        self._farthest[row] = farthest

    @torch.inference_mode()
    def _move(self, ring: int, source: int, start: int, count: int) -> None:
        for _, tensors in self._layers_with(ring) if count else ():
            for tensor in tensors:
                tensor[:, start : start + count] = tensor[:, source : source + count]

    @torch.inference_mode()
    def _repack(self, runs: Runs) -> None:
        """One layer at a time, so that the old and the new tensors are never all there at once."""
        before, held = self._runs[runs.ring], self._held(runs.ring)
        self._runs[runs.ring], self.allocation = runs, Allocation()
        for layer, tensors in self._layers_with(runs.ring):
            for at, new in enumerate(self._allocate(layer)):
                for row, count in held.items():
                    old = tensors[at].narrow(1, before.start(row), count)
                    new.narrow(1, runs.start(row), count).copy_(old)
                tensors[at] = new

    @torch.inference_mode()
    def _resize_rows(self, rows: int) -> None:
        kept, self._rows = min(rows, self._rows), rows
        for layer, tensors in zip(self._layers, self.memory, strict=True):
            for at, new in enumerate(() if isinstance(layer, Slots) else self._allocate(layer)):
                new[:kept] = tensors[at][:kept]
                tensors[at], self.allocation = new, Allocation()

    def _layers_with(self, ring: int) -> Iterator[tuple[LayerState, list[Tensor]]]:
        pairs = zip(self._layers, self.memory, strict=True)
        return (pair for pair in pairs if isinstance(pair[0], Slots) and pair[0].ring == ring)

    def _recurrent_tensors(self) -> list[Tensor]:
        pairs = zip(self._layers, self.memory, strict=True)
        return [each for layer, own in pairs if not isinstance(layer, Slots) for each in own]

    def _room(self) -> Room:
        return Room(self._rows, self._drafts, {r: runs.slots for r, runs in self._runs.items()})

    def _allocate(self, layer: LayerState) -> list[Tensor]:
        try:
            return [_tensor_for(blank, self._device) for blank in layer.blanks(self._room())]
        except RuntimeError as error:
            raise ArgumentError(
                f"there is no memory for a cache of {self.nbytes() / 1e9:.1f} GB; "
                "lower max_batch_size or max_new_tokens"
            ) from error


def _tensor_for(blank: Blank, device: torch.device) -> Tensor:
    tensor = torch.empty(blank.shape, dtype=blank.dtype, device=device)
    mark_dynamic(tensor, [*blank.dynamic])
    return tensor
