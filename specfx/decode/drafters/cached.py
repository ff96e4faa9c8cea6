"""What the drafters that run a network have in common."""

from abc import abstractmethod
from collections import Counter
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
        self._read = Counter[int]()  # how many of each row's tokens

    def start(self, target_cache: BatchCache, most_drafts: int) -> None:
        self.stop()
        self.caches = [runner.new_cache([], most_drafts) for runner in self._runners]

    def stop(self) -> None:
        self.caches = ()
        self._read.clear()

    def admit(self, sequence: SeqState, source: int = 0, length: int = 0) -> None:
        read = self._read[sequence.row] = self._resumable(source, length)
        for cache in self.caches:
            cache.take_over(sequence.row, source, read)

    def release(self, row: int, keeps: bool) -> None:
        if not keeps:
            del self._read[row]
            for cache in self.caches:
                cache.free(row)

    def _resumable(self, source: int, length: int) -> int:
        read = min(self._read[source], length)
        reaches = {cache.reach(source, read) for cache in self.caches}
        return reaches.pop() if len(reaches) == 1 else 0

    def backlog(self, sequences: list[SeqState]) -> int:
        unread = (self._count_unread(s) for s in sequences if len(s.tokens) < self.max_length)
        return sum(max(0, count - self.usual_unread) for count in unread)

    def _count_unread(self, sequence: SeqState) -> int:
        return len(sequence.tokens) - self._read[sequence.row]

    def _places_of_chain(
        self, rows: list[int], read: list[int], counts: list[int], length: int
    ) -> list[list[tuple[int, ...]]]:
        """For a step that reads `counts` tokens after those `read`, and one for each draft."""
        (cache,), ones = self.caches, [1] * len(rows)
        cache.roll_back(rows, read)
        ends = (first + count + length - 1 for first, count in zip(read, counts, strict=True))
        cache.make_room(dict(zip(rows, ends, strict=True)))  # so that no row moves between steps
        first = cache.append_on_host(rows, counts)
        return [first, *(cache.append_on_host(rows, ones, ones) for _ in range(length - 1))]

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
        self._unread: dict[int, list[Tensor]] = {}  # each row's states, from position `_read` on

    @staticmethod
    @abstractmethod
    def runners_for(head: Any, target: ModelRunner, options: Options) -> tuple[CompiledModel, ...]:
        """The compiled steps of one module. They share the cache that the first one makes."""

    def stop(self) -> None:
        self._unread.clear()
        super().stop()

    def reach(self, sequence: SeqState, source: int, length: int) -> int:
        """The target gives no states for the tokens that it skips, so it must have them all."""
        if len(sequence.tokens) >= self.max_length:
            return length
        read, resumable = self._read[source], self._resumable(source, length)
        if resumable < read:
            return resumable
        return min(length, read + sum(map(len, self._unread.get(source, ()))))

    def admit(self, sequence: SeqState, source: int = 0, length: int = 0) -> None:
        held, wanted = self._unread.get(source), length - self._read[source]
        self._unread[sequence.row] = [torch.cat(held)[:wanted]] if held and wanted > 0 else []
        super().admit(sequence, source, length)

    def release(self, row: int, keeps: bool) -> None:
        held = self._unread.pop(row, None)
        if keeps and held:  # as a copy, since a view would hold on to its whole step
            self._unread[row] = [torch.cat(held)]
        super().release(row, keeps)

    def nbytes(self) -> int:
        return sum(states.nbytes for held in self._unread.values() for states in held)

    def observe(self, sequences: list[SeqState], states: list[Tensor] | None) -> None:
        for sequence, rows in zip(sequences, states or (), strict=True):
            if len(sequence.tokens) < self.max_length:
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
