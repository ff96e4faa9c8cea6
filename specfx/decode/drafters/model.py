"""Draft with a small language model that has the target's tokenizer."""

from itertools import accumulate

from torch import Tensor

from specfx.decode.acceptance import RULES, Acceptance
from specfx.decode.confidence import EarlyStop
from specfx.decode.drafters.base import Drafter, Proposal
from specfx.decode.drafters.drafts import Drafts
from specfx.decode.sequence import SeqState
from specfx.decode.steps.runner import ModelRunner
from specfx.ir.devices import upload

# After a fully accepted draft, the drafter has read neither its last token nor the target's.
_USUAL_UNREAD = 2


class ModelDrafter(Drafter):
    """Reads a sequence only when asked to propose, so rounds without drafts cost nothing."""

    stops_early = True

    def __init__(
        self,
        runner: ModelRunner,
        max_length: int,
        target_vocabulary: int,
        relative_cost: float,
        acceptance: Acceptance = RULES["match"],
    ) -> None:
        self.max_length: int = max_length
        self.relative_cost = relative_cost
        self._runner, self._target_vocabulary = runner, target_vocabulary
        self._acceptance = acceptance
        self._cache, self._read = runner.new_cache([]), list[int]()

    def start(self, sequences: list[SeqState]) -> None:
        vars(self).pop("_cache", None)  # first, so that the next can have its memory
        self._cache = self._runner.new_cache(
            [min(s.max_length, self.max_length) for s in sequences]
        )
        self._read = [0] * len(sequences)

    def propose(
        self, sequences: list[SeqState], limits: list[int], early_stop: EarlyStop | None = None
    ) -> Proposal:
        vocabulary, device = self._target_vocabulary, self._runner.device
        drafts = Drafts(sequences, max(limits), vocabulary, self._acceptance, device)
        for position in range(max(limits)):
            places = [place for place, limit in enumerate(limits) if limit > position]
            drafting = [sequences[place] for place in places]
            if position == 0:
                logits = self._catch_up(drafting)
            else:
                last = drafts.column(places, position - 1)
                logits = self._read_tokens(drafting, [1] * len(places), last)
            drafts.choose(logits, [(place, position) for place in places])
            if drafts.are_enough(early_stop, places, position):
                break
        return drafts.proposal(limits)

    def observe(self, sequences: list[SeqState], states: list[Tensor] | None) -> None:
        for sequence in sequences:  # its last token is the target's, in place of any rejected draft
            self._read[sequence.row] = min(self._read[sequence.row], len(sequence.tokens) - 1)

    def backlog(self, sequences: list[SeqState]) -> int:
        unread = (
            len(s.tokens) - self._read[s.row] for s in sequences if len(s.tokens) < self.max_length
        )
        return sum(max(0, count - _USUAL_UNREAD) for count in unread)

    def _catch_up(self, sequences: list[SeqState]) -> Tensor:
        rows = [sequence.row for sequence in sequences]
        self._cache.roll_back(rows, [self._read[row] for row in rows])
        unread = [sequence.tokens[self._read[sequence.row] :] for sequence in sequences]
        tokens = upload([token for row in unread for token in row], self._runner.device)
        return self._read_tokens(sequences, [len(row) for row in unread], tokens)

    def _read_tokens(self, sequences: list[SeqState], counts: list[int], tokens: Tensor) -> Tensor:
        """The logits after each sequence's last token."""
        rows = [sequence.row for sequence in sequences]
        for row, count in zip(rows, counts, strict=True):
            self._read[row] += count
        tokens = tokens.clamp(max=self._runner.spec.vocabulary - 1)
        last = [end - 1 for end in accumulate(counts)]
        return self._runner.run(self._cache, rows, counts, tokens, keep=last).logits
