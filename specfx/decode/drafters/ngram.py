"""Draft by lookup: propose what followed the sequence's last few tokens the last time."""

from itertools import cycle, islice

import torch

from specfx.decode.confidence import EarlyStop
from specfx.decode.drafters.base import Drafter, Proposal
from specfx.decode.sequence import SeqState

_MATCH_LENGTHS = (4, 3, 2)


class _Index:
    """Where each n-gram of one growing sequence last ended."""

    def __init__(self) -> None:
        self._ends: dict[tuple[int, ...], int] = {}
        self._indexed = 0

    def continuation(self, tokens: list[int], limit: int) -> list[int]:
        for end in range(self._indexed, len(tokens)):
            self._ends.update(
                (tuple(tokens[end - n : end]), end) for n in _MATCH_LENGTHS if n <= end
            )
        self._indexed = len(tokens)
        for n in _MATCH_LENGTHS:
            if (found := self._ends.get(tuple(tokens[-n:]))) is not None:
                # A match close to the end is a repetition, which is taken to go on.
                return list(islice(cycle(tokens[found : found + limit]), limit))
        return []


class NgramDrafter(Drafter):
    def __init__(self, max_length: int | None = None) -> None:
        self.max_length = max_length
        self._indexes: dict[int, _Index] = {}

    def start(self, sequences: list[SeqState], most_drafts: int) -> None:
        self._indexes = {sequence.row: _Index() for sequence in sequences}

    def propose(
        self, sequences: list[SeqState], limits: list[int], early_stop: EarlyStop | None = None
    ) -> Proposal:
        drafts = [
            self._indexes[sequence.row].continuation(sequence.tokens, limit)
            for sequence, limit in zip(sequences, limits, strict=True)
        ]
        counts = [len(draft) for draft in drafts]
        padded = [draft + [0] * (max(counts) - len(draft)) for draft in drafts]
        return Proposal(counts, torch.tensor(padded, dtype=torch.int64))
