"""Let the user's code have a say in each token, as if there were no drafts.

Such code may keep a state, as a grammar does. So it is asked about one position after another, and
about a drafted one only once it has itself chosen the draft before. It never sees a token undone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from specfx.decode.choices import Choices, Slot, Stream
from specfx.decode.sequence import SeqState
from specfx.errors import ArgumentError
from specfx.ir.devices import upload
from specfx.ir.ops.definition import accumulation_dtype
from specfx.ir.sampling import BAD_ROW

Processor = Callable[[Tensor, Tensor], Tensor]


class Pick(NamedTuple):
    token: int
    is_last: bool


class Guide(Protocol):
    """Chooses the tokens of the sequences that have it. Those of several advance in step."""

    def pick(self, slots: list[Slot], logits: Tensor) -> list[Pick]:
        """From a row of logits for each slot."""


class Verified(NamedTuple):
    """A sequence's drafts, and the target's logits before each of them and after the last."""

    sequence: SeqState
    drafts: Tensor
    logits: Tensor


def follow(guide: Guide, rows: Sequence[Verified]) -> list[list[int]]:
    """Each sequence's new tokens. They end where the guide departs from any sequence's draft."""
    drafts, gained = [row.drafts.tolist() for row in rows], [list[int]() for _ in rows]
    going_on = [*range(len(rows))]
    for offset in count():
        slots = [Slot(rows[at].sequence, rows[at].drafts[:offset]) for at in going_on]
        picks = guide.pick(slots, torch.stack([rows[at].logits[offset] for at in going_on]))
        for at, pick in zip(going_on, picks, strict=True):
            gained[at].append(pick.token)
        going_on = [at for at, pick in zip(going_on, picks, strict=True) if not pick.is_last]
        if not going_on or any(gained[at] != drafts[at][: offset + 1] for at in going_on):
            break
    return gained


@dataclass(frozen=True, eq=False)
class Processors:
    """The guide of one sequence: functions that are called as transformers calls its own."""

    functions: Sequence[Processor]

    def pick(self, slots: list[Slot], logits: Tensor) -> list[Pick]:
        (slot,) = slots
        choices = Choices(logits, slots, process=partial(self._process, slot))
        token = int(choices.tokens(Stream.SHARED))
        return [Pick(token, token == BAD_ROW or token in slot.sequence.stop_tokens)]

    def _process(self, slot: Slot, logits: Tensor) -> Tensor:
        ids = torch.cat([upload(slot.sequence.tokens, logits.device), slot.drafts])[None]
        scores = logits.to(accumulation_dtype(logits.dtype))
        for function in self.functions:
            scores = function(ids, scores)
            if not isinstance(scores, Tensor) or scores.shape != logits.shape:
                found = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
                raise ArgumentError(
                    f"a logits processor must return scores of shape {list(logits.shape)}, "
                    f"not {found}"
                )
        return scores
