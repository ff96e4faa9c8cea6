"""From the target's logits to the tokens that each sequence gains, the same on every rank."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from specfx.decode.acceptance import Acceptance
from specfx.decode.choices import Choices, Slot
from specfx.decode.drafters.base import Proposal
from specfx.decode.guides import Guide, Verified, follow
from specfx.decode.results import Logprobs
from specfx.decode.sequence import SeqState
from specfx.ir.devices import upload
from specfx.ir.ops.definition import accumulation_dtype
from specfx.parallel.communicator import Communicator


@dataclass(frozen=True)
class Judge:
    """Its `logits` have a row before each draft and after a sequence's last.

    Only the last pipeline stage's have any columns.
    """

    acceptance: Acceptance
    vocabulary: int
    ranks: Communicator
    users_code: Callable[[], AbstractContextManager[None]]

    def gains(self, logits: Tensor, active: list[SeqState], proposal: Proposal) -> list[list[int]]:
        """Each sequence's accepted drafts, and the target's next token."""
        if not active:
            return []
        return self.read(torch.cat([self._verdicts(logits, active, proposal), proposal.tokens], 1))

    def read(self, table: Tensor) -> list[list[int]]:
        """The same, from rows of the number of kept drafts, the next token and the drafts."""
        if not table.is_cpu:  # a rank that has failed would leave this device waiting for ever
            self.ranks.barrier()
        # The round's one transfer to the host.
        numbers, width = self.ranks.broadcast(table.flatten().tolist()), table.shape[1]
        rows = (numbers[start : start + width] for start in range(0, len(numbers), width))
        return [[*drafts[:kept], following] for kept, following, *drafts in rows]

    def logprobs(
        self, logits: Tensor, active: list[SeqState], proposal: Proposal, gained: list[list[int]]
    ) -> list[list[Logprobs]]:
        """For each gained token of the sequences that ask for them."""
        found: list[list[Logprobs]] = [[] for _ in active]
        if all(sequence.num_logprobs is None for sequence in active):
            return found
        for at, own in enumerate(_by_sequence(logits, proposal) if logits.shape[1] else ()):
            if (count := active[at].num_logprobs) is not None:
                found[at] = _logprobs(own, gained[at], count)
        if self.ranks.stage is self.ranks:
            return found
        return list(self.ranks.all_gather_object(found)[self.ranks.leader])

    def _verdicts(self, logits: Tensor, active: list[SeqState], proposal: Proposal) -> Tensor:
        """For each sequence, the number of drafts that it keeps, and the token that follows."""
        if not logits.shape[1]:
            return proposal.tokens.new_zeros((len(active), 2))
        if logits.shape[1] < self.vocabulary:  # some ids it only reads
            logits = F.pad(logits, (0, self.vocabulary - logits.shape[1]), value=-torch.inf)
        drafts = [own[:n] for own, n in zip(proposal.tokens, proposal.counts, strict=True)]
        if all(sequence.guide for sequence in active):
            verdicts = proposal.tokens.new_zeros((len(active), 2))
        else:
            pairs = zip(active, drafts, strict=True)
            slots = [Slot(s, own[:offset]) for s, own in pairs for offset in range(len(own) + 1)]
            verdicts = self.acceptance.verify(Choices(logits, slots), proposal)
        if any(sequence.guide for sequence in active):
            with self.users_code():
                _guide([*map(Verified, active, drafts, _by_sequence(logits, proposal))], verdicts)
        return verdicts


def _by_sequence(logits: Tensor, proposal: Proposal) -> tuple[Tensor, ...]:
    return tuple(logits.split([count + 1 for count in proposal.counts]))


def _guide(rows: list[Verified], verdicts: Tensor) -> None:
    by_guide = defaultdict[Guide, list[int]](list)
    for at, row in enumerate(rows):
        if row.sequence.guide:
            by_guide[row.sequence.guide].append(at)
    for guide, places in by_guide.items():
        gained = follow(guide, [rows[at] for at in places])
        verdicts[places] = upload([[len(own) - 1, own[-1]] for own in gained], verdicts.device)


def _logprobs(logits: Tensor, tokens: list[int], count: int) -> list[Logprobs]:
    values = logits[: len(tokens)].log_softmax(-1, dtype=accumulation_dtype(logits.dtype))
    # The chosen id is -1 where none could be, and then nobody reads its row.
    chosen = upload([[token] for token in tokens], logits.device).clamp(0, logits.shape[1] - 1)
    ids = torch.cat([values.topk(min(count, logits.shape[1])).indices, chosen], 1)
    rows = zip(ids.tolist(), values.gather(1, ids).tolist(), strict=True)
    return [dict(zip(*row, strict=True)) for row in rows]
