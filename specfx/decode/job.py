"""One call of a Speculator: its answers as they grow, and the way to cancel one of them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain

from specfx.decode.answer import Answer, conclude
from specfx.decode.loop import Loop
from specfx.decode.pair import Pair
from specfx.decode.prompts.settings import checked_integer
from specfx.decode.results import Chunk, Generation
from specfx.decode.rows import Rows


@dataclass
class Job:
    """If it `is_watched` on any rank, the ranks meet after each round, to hear of cancellations."""

    pair: Pair
    loop: Loop
    rows: Rows | None  # until the call ends
    answers: list[Answer]
    is_watched: bool
    _cancelled: set[int] = field(default_factory=set)

    def rounds(self) -> Iterator[list[Chunk]]:
        """Each answer's last chunk has a reason. The caller hands them on within `users_code`."""
        by_sequence = {answer.sequence: answer for answer in self.answers}
        empty = [(sequence, list[int]()) for sequence in by_sequence if not sequence.room]
        for progress in chain([empty], self.loop.run(by_sequence, self.rows)):
            if chunks := [by_sequence[sequence].add(tokens) for sequence, tokens in progress]:
                yield chunks
            while self.is_watched and (chunks := self._abort()):
                yield chunks

    def cancel(self, index: int | None = None) -> None:
        """From any thread, and on any rank. None stands for all."""
        count = len(self.answers)
        own = range(count) if index is None else [checked_integer("index", index, 0, count - 1)]
        self._cancelled.update(own)

    def result(self) -> Generation:
        self.loop.stats.notes[:0] = self.loop.notes()
        return conclude(self.answers, self.loop.stats, self.pair.encoder.context_words)

    def _abort(self) -> list[Chunk]:
        own = self._cancelled.copy()
        self._cancelled -= own
        if not self.pair.ranks.any(bool(own)):
            return []
        indices = sorted(set().union(*self.pair.ranks.all_gather_object(own)))
        going_on = (self.answers[at] for at in indices if self.answers[at].sequence.room)
        return [answer.add([], is_aborted=True) for answer in going_on]
