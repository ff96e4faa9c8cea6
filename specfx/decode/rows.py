"""The rows of a batch: which sequence has each, and what a finished one has left there."""

from collections.abc import Callable, Sequence
from itertools import compress, count
from operator import ne

from specfx.decode.drafters.base import Drafter
from specfx.decode.sequence import SeqState
from specfx.decode.steps.cache import MARKED_TOKENS, BatchCache
from specfx.decode.steps.runner import ModelRunner
from specfx.parallel.communicator import Communicator


class Rows:
    """A row is one place in the target's cache and in the drafters'. All ranks choose alike."""

    def __init__(
        self,
        target: ModelRunner,
        drafters: Sequence[Drafter],
        most_drafts: int,
        ranks: Communicator,
        reuses: bool = False,
    ) -> None:
        self._drafters, self._ranks, self._reuses = drafters, ranks, reuses
        drafts = max(most_drafts, MARKED_TOKENS) if reuses else most_drafts
        self.cache = target.new_cache([], drafts)
        for drafter in drafters:
            drafter.start(self.cache, drafts)
        self._texts: dict[int, list[int]] = {}  # of every row in use
        self._prompt_lengths: dict[int, int] = {}
        self._idle: list[int] = []  # those whose sequences have ended, the oldest first
        self._lookahead = max((drafter.lookahead for drafter in drafters), default=0)

    def admit(self, sequence: SeqState, most_rows: int, may_reuse: Callable[[], bool]) -> int:
        """Give a sequence a row, and return how many of its tokens need not be read."""
        source, length = self._best_source(sequence)
        length = length if length and may_reuse() else 0
        if source in self._idle and self._goes_on_from(source, length):
            row = source
        elif self._idle and len(self._texts) >= most_rows:
            row = self._idle[0]
        else:
            row = next(each for each in count() if each not in self._texts)
        self._idle = [each for each in self._idle if each != row]
        sequence.row, sequence.is_kept, self._texts[row] = row, self._reuses, sequence.tokens
        self._prompt_lengths[row] = sequence.prompt_length
        self.cache.take_over(row, source, length)
        self.cache.make_room({row: len(sequence.tokens)})
        for drafter in self._drafters:
            drafter.admit(sequence, source, length)
        return length

    def release(self, sequence: SeqState) -> None:
        if sequence.is_kept and not sequence.error:
            self._idle.append(sequence.row)
            for drafter in self._drafters:
                drafter.release(sequence.row, keeps=True)
        else:
            self._free(sequence.row)

    def trim(self, most_rows: int, most_bytes: int) -> bool:
        """Free the oldest idle rows until the rest fit. False if not even empty caches do."""
        if not self._ranks.any(self.nbytes() > most_bytes) and len(self._idle) <= most_rows:
            return True
        while len(self._idle) > most_rows:
            self._free(self._idle.pop(0))
        while self._ranks.any(self.nbytes(once_shrunk=True) > most_bytes):
            if not self._idle:
                return False
            self._free(self._idle.pop(0))
        for cache in self._caches():
            cache.shrink()
        return True

    def close(self) -> None:
        for drafter in self._drafters:
            drafter.stop()

    @property
    def holds_a_text(self) -> bool:
        return bool(self._texts)

    def nbytes(self, once_shrunk: bool = False) -> int:
        in_caches = sum(cache.nbytes(once_shrunk) for cache in self._caches())
        return in_caches + sum(drafter.nbytes() for drafter in self._drafters)

    def _caches(self) -> list[BatchCache]:
        return [self.cache, *(cache for drafter in self._drafters for cache in drafter.caches)]

    def _free(self, row: int) -> None:
        del self._texts[row], self._prompt_lengths[row]
        self.cache.free(row)
        for drafter in self._drafters:
            drafter.release(row, keeps=False)

    def _goes_on_from(self, row: int, length: int) -> bool:
        """Whether a match is the same chat's. Another chat, with the same start, gets a copy."""
        whole = self._prompt_lengths[row]
        return whole - length <= min(length, MARKED_TOKENS + self._lookahead)

    def _best_source(self, sequence: SeqState) -> tuple[int, int]:
        """The row with the most of its tokens. The last is always read, for its logits."""
        if not (self._reuses and self._texts):
            return 0, 0
        rows = [*reversed(self._idle), *sorted({*self._texts} - {*self._idle})]
        tokens = sequence.tokens
        shared = (_in_common(tokens, self._texts[row]) - self._lookahead for row in rows)
        lengths = self._ranks.all_reduce_min([max(0, min(n, len(tokens) - 1)) for n in shared])
        # A length that suits one model, or one pipeline stage, may be out of another's reach.
        while True:
            own = [self._reach(sequence, *pair) for pair in zip(rows, lengths, strict=True)]
            if (reached := self._ranks.all_reduce_min(own)) == lengths:
                return rows[lengths.index(max(lengths))], max(lengths)
            lengths = reached

    def _reach(self, sequence: SeqState, row: int, length: int) -> int:
        reaches = (drafter.reach(sequence, row, length) for drafter in self._drafters)
        return min([self.cache.reach(row, length), *reaches])


def _in_common(ours: list[int], theirs: list[int]) -> int:
    return next(compress(count(), map(ne, ours, theirs)), min(len(ours), len(theirs)))
