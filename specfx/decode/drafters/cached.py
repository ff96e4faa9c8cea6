"""What the drafters that run a network have in common."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from specfx.decode.acceptance import RULES, Acceptance
from specfx.decode.drafters.base import Drafter
from specfx.decode.drafters.drafts import Drafts
from specfx.decode.sequence import SeqState
from specfx.decode.steps.cache import BatchCache
from specfx.decode.steps.compiled_model import CompiledModel
from specfx.decode.steps.runner import ModelRunner
from specfx.decode.steps.taps import Tap
from specfx.options import Options


@dataclass(frozen=True)
class DrafterConfig:
    """What a drafter is told about its target, and about the loop."""

    max_length: int
    vocabulary: int
    relative_cost: float
    acceptance: Acceptance = RULES["match"]
    taps: tuple[Tap, ...] = ()


class CachedDrafter(Drafter):
    """A drafter with a cache for each of its `runners`.

    It reads a sequence only when asked to propose, so rounds without drafts compute nothing.
    """

    max_length: int
    usual_unread: int  # the tokens that it has to read after a draft that was all accepted

    def __init__(self, runners: Sequence[CompiledModel], config: DrafterConfig) -> None:
        self.max_length, self.relative_cost = config.max_length, config.relative_cost
        self._runners, self._config, self._device = runners, config, runners[0].device
        self._caches: list[BatchCache] = []
        self._read: list[int] = []  # how many of each row's tokens

    def start(self, sequences: list[SeqState], most_drafts: int) -> None:
        self._caches.clear()  # first, so that the next can have their memory
        capacities = [min(s.max_length, self.max_length) + (self.block or 0) for s in sequences]
        self._caches += [runner.new_cache(capacities, most_drafts) for runner in self._runners]
        self._read = [0] * len(sequences)

    def backlog(self, sequences: list[SeqState]) -> int:
        unread = (self._count_unread(s) for s in sequences if len(s.tokens) < self.max_length)
        return sum(max(0, count - self.usual_unread) for count in unread)

    def _count_unread(self, sequence: SeqState) -> int:
        return len(sequence.tokens) - self._read[sequence.row]

    def _new_drafts(self, sequences: list[SeqState], width: int) -> Drafts:
        config = self._config
        return Drafts(sequences, width, config.vocabulary, config.acceptance, self._device)


class TappedDrafter(CachedDrafter):
    """A drafter that runs a head. It keeps the target's states until it is asked to propose."""

    usual_unread = 16

    def __init__(self, modules: list[tuple[Any, ...]], config: DrafterConfig) -> None:
        """`modules` has the result of `runners_for` for each module of the head."""
        super().__init__([runners[0] for runners in modules], config)
        self.taps, self._modules = config.taps, modules
        self._unread: list[list[Tensor]] = []  # each row's states, from position `_read` on

    @staticmethod
    @abstractmethod
    def runners_for(head: Any, target: ModelRunner, options: Options) -> tuple[CompiledModel, ...]:
        """The compiled steps of one module. They share the cache that the first one makes."""

    def start(self, sequences: list[SeqState], most_drafts: int) -> None:
        self._unread = [[] for _ in sequences]
        super().start(sequences, most_drafts)

    def observe(self, sequences: list[SeqState], states: list[Tensor] | None) -> None:
        for sequence, rows in zip(sequences, states or (), strict=True):
            if sequence.room and len(sequence.tokens) < self.max_length:
                self._unread[sequence.row].append(rows)
            else:
                self._unread[sequence.row].clear()

    def _count_unread(self, sequence: SeqState) -> int:
        """The target has not yet read the last token, so that one has no state."""
        return super()._count_unread(sequence) - 1

    def _take(self, sequences: list[SeqState], again: int = 0) -> Tensor:
        """Their unread states, end to end. The last `again` of each stay unread."""
        states = torch.cat([rows for s in sequences for rows in self._unread[s.row]])
        counts = list(map(self._count_unread, sequences))
        for sequence, rows in zip(sequences, states.split(counts), strict=True):
            done = max(0, len(rows) - again)
            self._read[sequence.row] += done
            self._unread[sequence.row] = [rows[done:]] if again else []
        return states
