"""What each kind of layer keeps of the tokens that it has read."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from specfx.ir import ops
from specfx.ir.ops.definition import accumulation_dtype


class Room(NamedTuple):
    """What a batch asks of every layer."""

    rows: int
    drafts: int  # the most tokens of a row that may be taken back
    slots: Mapping[int, int]  # of all rows together, by the size of a ring


class Blank(NamedTuple):
    """A tensor to allocate. Its `dynamic` sizes follow the batch."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    dynamic: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class LayerState(ABC):
    """No kernel reads what it has not written, so no state is cleared, or resident until used."""

    undoes_any_token: ClassVar[bool] = True  # or only those that it was told are drafts

    @property
    def keeps_every_token(self) -> bool:
        return False

    @abstractmethod
    def blanks(self, room: Room) -> list[Blank]:
        """The tensors that the layer's op takes, in its order."""


@dataclass(frozen=True)
class Slots(LayerState):
    """A slot for each token, of keys and values or of one latent. A row has a run of slots.

    A layer with a window goes round a `ring` of that many slots, which other layers leave at 0.
    The ring has `slack` more slots than the window, and so many tokens can be undone.
    """

    heads: int
    features: tuple[int, ...]
    dtype: torch.dtype
    ring: int = 0
    slack: int = 0

    @property
    def keeps_every_token(self) -> bool:
        return not self.ring

    def blanks(self, room: Room) -> list[Blank]:
        slots = room.slots[self.ring]
        return [Blank((self.heads, slots, each), self.dtype, (1,)) for each in self.features]


@dataclass(frozen=True)
class RecentInputs(LayerState):
    """Of a convolution that looks `reach` tokens back."""

    channels: int
    reach: int
    dtype: torch.dtype

    undoes_any_token: ClassVar[bool] = False

    @staticmethod
    def of(x: Tensor, weight: Tensor, dilation: int, **_: Any) -> "RecentInputs":
        return RecentInputs(x.shape[1], (weight.shape[1] - 1) * dilation, x.dtype)

    def blanks(self, room: Room) -> list[Blank]:
        length = max(1, self.reach + room.drafts)
        return [Blank((room.rows, length, self.channels), self.dtype, (0, 1))]


@dataclass(frozen=True)
class Recurrence(LayerState):
    """One matrix for each head, and a log of the tokens that it has not taken in yet."""

    heads: int
    depth: int
    width: int
    gates: int
    dtype: torch.dtype

    undoes_any_token: ClassVar[bool] = False

    @staticmethod
    def of(x: Tensor, key: Tensor, gate: Tensor, **_: Any) -> "Recurrence":
        sizes = x.shape[1], key.shape[2], x.shape[2], gate.shape[2]
        return Recurrence(*sizes, accumulation_dtype(x.dtype))

    def blanks(self, room: Room) -> list[Blank]:
        # A step replays the last round's drafts while it logs its own, one token further on.
        length, entry = 2 * room.drafts + 1, self.depth + self.width + self.gates
        return [
            Blank((room.rows, self.heads, self.depth, self.width), self.dtype, (0,)),
            Blank((room.rows, length, self.heads, entry), self.dtype, (0, 1)),
        ]


# The state that a recurrent op needs, by its other operands.
STATES: dict[Any, Callable[..., LayerState]] = {
    ops.short_conv: RecentInputs.of,
    ops.delta_rule: Recurrence.of,
    ops.selective_scan: Recurrence.of,
}
