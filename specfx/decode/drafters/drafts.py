"""Turn a drafter's logits into a proposal, by the same filters and noise as the target's."""

import torch
import torch.nn.functional as F
from torch import Tensor

from specfx.decode.acceptance import Acceptance
from specfx.decode.choices import Choices, Slot
from specfx.decode.confidence import EarlyStop
from specfx.decode.drafters.base import Proposal
from specfx.decode.sequence import SeqState
from specfx.ir.devices import upload


class Drafts:
    """A table of one round's tokens: a row for each sequence, and a column for each position."""

    def __init__(
        self,
        sequences: list[SeqState],
        width: int,
        vocabulary: int,
        acceptance: Acceptance,
        device: torch.device,
    ) -> None:
        self._sequences, self._vocabulary, self._acceptance = sequences, vocabulary, acceptance
        # A draft that is not yet chosen counts as the last token, which a penalty has seen anyway.
        self.tokens = upload([[sequence.tokens[-1]] * width for sequence in sequences], device)
        self._probabilities: Tensor | None = None
        self._logits: list[Tensor] = []
        self._width = width

    def column(self, places: list[int], position: int) -> Tensor:
        return self.tokens.view(-1)[self._index([(place, position) for place in places])]

    def choose(self, logits: Tensor, cells: list[tuple[int, int]]) -> None:
        """Fill a cell, given as its place and its position, from each row of `logits`."""
        slots = [Slot(self._sequences[place], self.tokens[place, :at]) for place, at in cells]
        tokens, chances = self._acceptance.draft(Choices(logits, slots, self._vocabulary))
        index = self._index(cells)
        self.tokens.view(-1)[index] = tokens
        self._logits.append(logits)
        if chances is not None and self._probabilities is None:
            self._probabilities = chances.new_empty((*self.tokens.shape, self._vocabulary))
        if self._probabilities is not None:  # greedy rows may outlast the others
            certain = chances if chances is not None else F.one_hot(tokens, self._vocabulary)
            self._probabilities.flatten(0, 1)[index] = certain.to(self._probabilities.dtype)

    def are_enough(self, early_stop: EarlyStop | None, places: list[int], position: int) -> bool:
        """Ask about the column that was chosen last."""
        if early_stop is None:
            return False
        logits = self._logits[-1].float()
        # A drafter that has broken down may name a token beyond its own, and has NaN for all.
        chosen = self.column(places, position).clamp(max=logits.shape[1] - 1)
        confidences = logits.softmax(-1).gather(1, chosen[:, None]).nan_to_num_()
        if not early_stop.wants_more(places, confidences.flatten().tolist()):
            self._width = position + 1
        return self._width == position + 1

    def proposal(self, limits: list[int]) -> Proposal:
        counts = [min(limit, self._width) for limit in limits]
        return Proposal(counts, self.tokens, self._probabilities, tuple(self._logits))

    def _index(self, cells: list[tuple[int, int]]) -> slice | Tensor:
        flat = [place * self.tokens.shape[1] + position for place, position in cells]
        even = slice(flat[0], flat[-1] + 1, flat[1] - flat[0] if flat[1:] else 1)
        is_even = flat == list(range(even.start, even.stop, even.step))
        return even if is_even else upload(flat, self.tokens.device)
