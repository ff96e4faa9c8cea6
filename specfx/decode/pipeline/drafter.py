"""The drafter, as the pipeline stages that do not hold it see it."""

import torch

from specfx.decode.confidence import EarlyStop
from specfx.decode.drafters.base import Drafter, Proposal
from specfx.decode.sequence import SeqState


class RemoteDrafter(Drafter):
    """It has the real one's limits, and leaves room for the drafts that the last stage sends."""

    def __init__(self, original: Drafter) -> None:
        self.taps, self.relative_cost = original.taps, original.relative_cost
        self.max_length, self.block = original.max_length, original.block
        self.stops_early = original.stops_early

    def propose(
        self, sequences: list[SeqState], limits: list[int], early_stop: EarlyStop | None = None
    ) -> Proposal:
        return Proposal(limits, torch.zeros(len(limits), max(limits), dtype=torch.int64))
