"""Draft by lookup: propose what followed the longest earlier match of a sequence's end."""

from collections import defaultdict
from itertools import cycle, islice

import torch

from specfx.decode.confidence import EarlyStop
from specfx.decode.drafters.base import Drafter, Proposal
from specfx.decode.sequence import SeqState

# A match is sought among the latest places that end in the same two, four or eight tokens.
_KEY_LENGTHS, _CANDIDATES = (8, 4, 2), 16
_LONGEST_MATCH = 33  # whose draft is as long as any can be


class _Index:
    """Where the n-grams of one growing sequence have ended. No other sequence's text enters it."""

    def __init__(self) -> None:
        self._ends = defaultdict[tuple[int, ...], list[int]](list)
        self._indexed = 0

    def continuation(self, tokens: list[int], limit: int) -> list[int]:
        """A longer match is likelier to go on, so it gets a longer draft."""
        for end in range(self._indexed, len(tokens)):
            for length in (each for each in _KEY_LENGTHS if each <= end):
                self._ends[tuple(tokens[end - length : end])].append(end)
        self._indexed = len(tokens)
        keys = (tuple(tokens[-length:]) for length in _KEY_LENGTHS)
        if not (ends := next(filter(None, map(self._ends.get, keys)), None)):
            return []
        length, found = max((_match_length(tokens, end), end) for end in ends[-_CANDIDATES:])
        # A match close to the end is a repetition, which is taken to go on.
        return list(islice(cycle(tokens[found : found + limit]), min(limit, 2 * length - 1)))


def _match_length(tokens: list[int], end: int) -> int:
    most = min(end, _LONGEST_MATCH)
    return next((back for back in range(most) if tokens[end - 1 - back] != tokens[-1 - back]), most)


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
