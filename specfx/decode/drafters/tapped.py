"""What the drafters that read the target's hidden states have in common."""

from dataclasses import dataclass

import torch
from torch import Tensor

from specfx.decode.acceptance import Acceptance
from specfx.decode.drafters.base import Drafter
from specfx.decode.sequence import SeqState
from specfx.decode.steps.taps import Tap

_USUAL_UNREAD = 16  # a long draft, all accepted


@dataclass(frozen=True)
class Terms:
    """What a drafter is told about its target, and about the loop."""

    taps: tuple[Tap, ...]
    max_length: int
    vocabulary: int
    relative_cost: float
    acceptance: Acceptance


class TappedDrafter(Drafter):
    """Keeps the states until it is asked to propose, so rounds without drafts compute nothing."""

    def __init__(self, terms: Terms) -> None:
        self.taps, self.relative_cost = terms.taps, terms.relative_cost
        self.max_length: int = terms.max_length
        self._terms = terms
        self._read: list[int] = []
        self._unread: list[list[Tensor]] = []  # each row's states, from position `_read` on

    def start(self, sequences: list[SeqState]) -> None:
        self._read, self._unread = [0] * len(sequences), [[] for _ in sequences]

    def observe(self, sequences: list[SeqState], states: list[Tensor] | None) -> None:
        for sequence, rows in zip(sequences, states or (), strict=True):
            if sequence.room and len(sequence.tokens) < self.max_length:
                self._unread[sequence.row].append(rows)
            else:
                self._unread[sequence.row].clear()

    def backlog(self, sequences: list[SeqState]) -> int:
        unread = (self._count_unread(s) for s in sequences if len(s.tokens) < self.max_length)
        return sum(max(0, count - _USUAL_UNREAD) for count in unread)

    def _count_unread(self, sequence: SeqState) -> int:
        """The target has not yet read the last token, so that one has no state."""
        return len(sequence.tokens) - 1 - self._read[sequence.row]

    def _take(self, sequences: list[SeqState], again: int = 0) -> Tensor:
        """Their unread states, end to end. The last `again` of each stay unread."""
        states = torch.cat([rows for s in sequences for rows in self._unread[s.row]])
        counts = list(map(self._count_unread, sequences))
        for sequence, rows in zip(sequences, states.split(counts), strict=True):
            done = max(0, len(rows) - again)
            self._read[sequence.row] += done
            self._unread[sequence.row] = [rows[done:]] if again else []
        return states
