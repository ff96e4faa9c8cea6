"""Draft by lookup: propose what followed the longest earlier match of a sequence's end."""

from collections import defaultdict
from itertools import accumulate, cycle, islice, takewhile
from operator import eq, mul
from typing import NamedTuple

import torch

from specfx.decode.confidence import Calibration, EarlyStop
from specfx.decode.drafters.base import Drafter, Proposal
from specfx.decode.sequence import SeqState

# A match is sought among the latest places that end in the same two, four or eight tokens.
_KEY_LENGTHS, _CANDIDATES = (8, 4, 2), 16
_LONGEST_MATCH = 33  # whose draft is as long as any can be
_EVEN_ODDS = 4  # until more is known, a match of this length goes on half of the time


class _Match(NamedTuple):
    length: int
    draft: list[int]

    def confidences(self) -> list[float]:
        """Each token that is accepted lengthens the match."""
        lengths = range(self.length, self.length + len(self.draft))
        return [length / (length + _EVEN_ODDS) for length in lengths]


class _Index:
    """Where the n-grams of one growing sequence have ended. No other sequence's text enters it."""

    def __init__(self) -> None:
        self._ends = defaultdict[tuple[int, ...], list[int]](list)
        self._indexed = 0

    def match(self, tokens: list[int], limit: int) -> _Match:
        """A longer match is likelier to go on, so it gets a longer draft."""
        for end in range(self._indexed, len(tokens)):
            for length in (each for each in _KEY_LENGTHS if each <= end):
                self._ends[tuple(tokens[end - length : end])].append(end)
        self._indexed = len(tokens)
        keys = (tuple(tokens[-length:]) for length in _KEY_LENGTHS)
        if not (ends := next(filter(None, map(self._ends.get, keys)), None)):
            return _Match(0, [])
        length, found = max((_match_length(tokens, end), end) for end in ends[-_CANDIDATES:])
        # A match close to the end is a repetition, which is taken to go on.
        following = cycle(tokens[found : found + limit])
        return _Match(length, list(islice(following, min(limit, 2 * length - 1))))


def _match_length(tokens: list[int], end: int) -> int:
    most = min(end, _LONGEST_MATCH)
    return next((back for back in range(most) if tokens[end - 1 - back] != tokens[-1 - back]), most)


class NgramDrafter(Drafter):
    def __init__(self, max_length: int | None = None) -> None:
        self.max_length = max_length
        self._indexes: dict[int, _Index] = {}

    def stop(self) -> None:
        self._indexes.clear()

    def admit(self, sequence: SeqState, source: int = 0, length: int = 0) -> None:
        self._indexes[sequence.row] = _Index()

    def release(self, row: int, keeps: bool) -> None:
        self._indexes.pop(row, None)

    def propose(
        self, sequences: list[SeqState], limits: list[int], early_stop: EarlyStop | None = None
    ) -> Proposal:
        drafts = [
            self._indexes[sequence.row].match(sequence.tokens, limit).draft
            for sequence, limit in zip(sequences, limits, strict=True)
        ]
        counts = [len(draft) for draft in drafts]
        padded = [draft + [0] * (max(counts) - len(draft)) for draft in drafts]
        return Proposal(counts, torch.tensor(padded, dtype=torch.int64))


class Lookup(NgramDrafter):
    """Stands beside another drafter, and knows how good its own drafts would be.

    It learns that in every round, since a draft can be compared with the text without being tried.
    """

    def __init__(self) -> None:
        super().__init__()
        self._calibration = Calibration()
        self._pending: list[tuple[SeqState, int, _Match]] = []

    def chances(self, sequences: list[SeqState], most: int) -> list[list[float]]:
        """For each row and each length of its draft, the chance that it keeps it all."""
        matches = [self._indexes[s.row].match(s.tokens, min(most, s.room - 1)) for s in sequences]
        self._pending = [(s, len(s.tokens), m) for s, m in zip(sequences, matches, strict=True)]
        chance = self._calibration.chance
        return [[*accumulate(map(chance, match.confidences()), mul)] for match in matches]

    def learn(self) -> None:
        """From the tokens that the sequences have gained since `chances`."""
        for sequence, before, match in self._pending:
            gained = sequence.tokens[before:]
            right = sum(takewhile(bool, map(eq, match.draft, gained)))
            self._calibration.learn(match.confidences()[: len(gained)], right)
        self._pending = []
