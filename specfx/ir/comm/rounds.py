"""What a channel asks of the wire between its ranks.

In a round, every rank sends one labelled frame to every other. So the ranks' rounds pair up
whatever each is doing, and all of them see the same labels.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from specfx.errors import RankError
from specfx.ir.comm.groups import Group


class Kind(IntEnum):
    DATA = 0
    OFFER = 1  # which no other rank has to take up
    FAILURE = 2
    BAD_ARGUMENT = 3


class Label(NamedTuple):
    kind: int
    is_first: bool  # of a call's frames
    notes: int  # a checksum of what else the ranks must have in common
    device_work: int  # launched since the last round
    text: str


class Wire(ABC):
    """It serves one round at a time."""

    def __init__(self, group: Group) -> None:
        self.group, self.rank, self.size = group, group.rank, group.size
        self.peers = [rank for rank in range(self.size) if rank != self.rank]

    @abstractmethod
    def begin(
        self, label: Label, outgoing: Sequence[Tensor], incoming: Sequence[Tensor], overlaps: bool
    ) -> "Round":
        """The tensors are contiguous, one for each rank. If it `overlaps`, it has a `meanwhile`."""

    @abstractmethod
    def has_failure_waiting(self) -> bool:
        """Whether another rank has begun the next round with the news of a failure."""


class Round(ABC):
    """Whatever does not fit its place in `incoming` arrives as bytes in `unplaced`."""

    def __init__(self, wire: Wire, label: Label, incoming: Sequence[Tensor]) -> None:
        self.label, self.labels, self.unplaced = label, list[Label](), dict[int, Tensor]()
        self._wire, self._incoming = wire, incoming

    @abstractmethod
    def start(self) -> None:
        """Send this rank's frame, without waiting."""

    @abstractmethod
    def finish(self, meanwhile: Callable[[], object] | None = None) -> None:
        """`meanwhile` runs while data moves. After an interrupt, it may be called again."""

    @property
    def during(self) -> str:
        return self.label.text if self.label.kind < Kind.FAILURE else "the report of an error"

    @property
    def is_agreed(self) -> bool:
        first = self.labels[0]
        return all(each.kind == first.kind and each.text == first.text for each in self.labels)

    @property
    def has_moved_data(self) -> bool:
        return self.is_agreed and all(each.notes == self.label.notes for each in self.labels)

    def _place(self, peer: int, size: int) -> Tensor:
        if self._incoming and self._incoming[peer].nbytes == size:
            return self._incoming[peer]
        self.unplaced[peer] = torch.empty(size, dtype=torch.uint8, device="cpu")
        return self.unplaced[peer]

    def check_all_placed(self) -> None:
        for peer, data in self.unplaced.items():
            raise RankError(
                f"during {self.label.text}, rank {peer} sent {len(data)} bytes where rank "
                f"{self._wire.rank} expected {self._incoming[peer].nbytes}"
            )
