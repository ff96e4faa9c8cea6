"""The rules that decide how much of a draft is kept. Each gives the target's own distribution."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from specfx.decode.choices import Choices, Slot, Stream, draw
from specfx.decode.drafters.base import Proposal
from specfx.ir.devices import upload
from specfx.ir.sampling import BAD_ROW
from specfx.lowering.direct import accept_drafts


class Acceptance(Protocol):
    def draft(self, choices: Choices) -> tuple[Tensor, Tensor | None]:
        """A drafter's tokens, and their rows' probabilities if `verify` needs them."""

    def verify(self, choices: Choices, proposal: Proposal) -> Tensor:
        """For each sequence, the number of drafts that it keeps and the token after them.

        `choices` are the target's, before each of a sequence's drafts and after its last.
        """


class Match:
    """Both models draw with the same noise, and a draft is kept while it is the target's token."""

    def draft(self, choices: Choices) -> tuple[Tensor, None]:
        return choices.tokens(Stream.SHARED).clamp(min=0), None

    def verify(self, choices: Choices, proposal: Proposal) -> Tensor:
        chosen = choices.tokens(Stream.SHARED)
        return accept_drafts(chosen, proposal.tokens, upload(proposal.counts, chosen.device))


def _until_a_failure(passes: Tensor) -> Tensor:
    return passes.cumprod(0).sum(0, keepdim=True)


def _through_the_last_pass(passes: Tensor) -> Tensor:
    return len(passes) - _until_a_failure(~passes.flip(0))


@dataclass(frozen=True)
class Coupling:
    """Keeps drafts by tests of chance. The next token makes up for what the drafter missed.

    `weigh` takes the target's and the drafter's probabilities at k + 1 slots, of which the
    drafter's last are zeros, and k drafts. It gives each draft's chance to pass, and for each
    number of kept drafts the next token's weights. `count` says how many the tests' results keep.
    """

    weigh: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    count: Callable[[Tensor], Tensor]

    def draft(self, choices: Choices) -> tuple[Tensor, Tensor | None]:
        tokens = choices.tokens(Stream.DRAFT)
        if choices.are_greedy:
            return tokens.clamp(min=0), None
        # A drafter that has broken down proposes token 0 for certain.
        is_bad = tokens == BAD_ROW
        probabilities = choices.probabilities().masked_fill_(is_bad[:, None], 0)
        probabilities[:, 0] += is_bad
        return tokens.clamp(min=0), probabilities

    def verify(self, choices: Choices, proposal: Proposal) -> Tensor:
        if choices.are_greedy:  # every rule keeps the same drafts
            return Match().verify(choices, proposal)
        targets, verdicts = _with_failure(choices.probabilities()), []
        ends = list(accumulate((count + 1 for count in proposal.counts), initial=0))
        for row, count in enumerate(proposal.counts):
            own, drafts = slice(ends[row], ends[row + 1]), proposal.tokens[row, :count]
            drafted = torch.zeros_like(targets[own])
            if proposal.probabilities is None or not count:
                drafted.scatter_(1, drafts[:, None], 1.0)
            else:
                given = proposal.probabilities[row, :count]
                drafted[:count, : given.shape[1]] = given
            verdicts.append(self._verdict(targets[own], drafted, drafts, choices.slots[own]))
        return torch.stack(verdicts)

    def _verdict(
        self, target: Tensor, drafted: Tensor, drafts: Tensor, slots: list[Slot]
    ) -> Tensor:
        chances, residuals = self.weigh(target, drafted, drafts)
        # A test is a draw between two tokens, so it has the sampler's noise on every device.
        odds = torch.stack([1 - chances, chances], -1).log()
        kept = self.count(draw(odds, slots[:-1], Stream.ACCEPT) == 1)
        # Only rounding can reject where the two models agree, and then nothing is left over.
        weights = residuals[kept].where(residuals[kept].sum() > 0, target[kept])
        following = draw(weights.log(), slots[:1], Stream.RESIDUAL)
        return torch.cat([kept, following.masked_fill(following == target.shape[1] - 1, BAD_ROW)])


def _with_failure(probabilities: Tensor) -> Tensor:
    """One more token, of which a bad row is certain. Only a sequence that gets there fails."""
    is_bad = probabilities[:, :1].isnan()
    return torch.cat([probabilities.masked_fill_(is_bad, 0), is_bad], 1)


def _ratios(target: Tensor, drafted: Tensor, drafts: Tensor) -> Tensor:
    return (target.gather(1, drafts[:, None]) / drafted.gather(1, drafts[:, None]))[:, 0]


def _token_by_token(target: Tensor, drafted: Tensor, drafts: Tensor) -> tuple[Tensor, Tensor]:
    """Speculative sampling (Leviathan et al. and Chen et al., 2023)."""
    return _ratios(target, drafted, drafts).clamp(max=1), (target - drafted).clamp(min=0)


def _as_a_block(target: Tensor, drafted: Tensor, drafts: Tensor) -> tuple[Tensor, Tensor]:
    """Block verification (Sun et al., 2024). A likely draft can redeem an earlier one."""
    shares = F.pad(_ratios(target, drafted, drafts), (1, 0), value=1.0)
    for place in range(1, len(shares)):
        shares[place] = (shares[place - 1] * shares[place]).clamp(max=1)
    residuals = (shares[:, None] * target - drafted).clamp(min=0)
    spare = residuals.sum(-1)
    return (spare / (spare + (1 - shares))).where(shares < 1, shares)[1:], residuals


RULES: dict[str, Acceptance] = {
    "match": Match(),
    "rejection": Coupling(_token_by_token, _until_a_failure),
    "block": Coupling(_as_a_block, _through_the_last_pass),
}
