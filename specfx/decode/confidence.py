"""End a draft where the drafter's own confidence says that more of it would not pay."""

from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

_EDGES = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.97)
_PRIOR_TRIES = 4  # for so many, a confidence is taken at its word
_MEMORY = 0.98  # how much of a bin's history survives one more try in it


class Calibration:
    """How often the target has accepted drafts, by the probability that the drafter gave them."""

    def __init__(self) -> None:
        self._accepted, self._tried = [0.0] * (len(_EDGES) + 1), [0.0] * (len(_EDGES) + 1)

    def chance(self, confidence: float) -> float:
        at = bisect(_EDGES, confidence)
        return (self._accepted[at] + _PRIOR_TRIES * confidence) / (self._tried[at] + _PRIOR_TRIES)

    def learn(self, confidences: Sequence[float], accepted: int) -> None:
        """From one draft. Tokens after a rejected one were never put to the test."""
        for position, confidence in enumerate(confidences[: accepted + 1]):
            at = bisect(_EDGES, confidence)
            self._accepted[at] = self._accepted[at] * _MEMORY + (position < accepted)
            self._tried[at] = self._tried[at] * _MEMORY + 1


@dataclass
class EarlyStop:
    """Ends one round's drafts where another token would cost more than it is likely to gain.

    `prices[n]` is the time of a round with n drafts, in tokens per row. No token is taken back: the
    rules of acceptance are exact only if a draft's length does not depend on what would follow it.
    """

    calibration: Calibration
    rate: float  # of acceptance, for tokens that are not drafted yet
    prices: Sequence[float]
    rows: int
    on_any_rank: Callable[[bool], bool] = bool  # each has its own prices, and all must stop alike
    _confidences: dict[int, list[float]] = field(default_factory=dict)
    _reach: dict[int, float] = field(default_factory=dict)  # the chance that a row keeps them all

    def wants_more(self, places: Sequence[int], confidences: Sequence[float]) -> bool:
        """Called after each draft step, with the rows that it served."""
        for place, confidence in zip(places, confidences, strict=True):
            self._confidences.setdefault(place, []).append(confidence)
            self._reach[place] = self._reach.get(place, 1.0) * self.calibration.chance(confidence)
        reach = sum(self._reach[place] for place in places) / self.rows
        return self._pays(len(self._confidences[places[0]]), reach * self.rate)

    def wants_next(self, places: Sequence[int], confidences: Sequence[float]) -> bool:
        """Called before each draft token, by a drafter that knows its chance beforehand.

        A first token is always wanted, or a drafter that has lost credit could never regain it.
        """
        reaches = {
            place: self._reach.get(place, 1.0) * self.calibration.chance(confidence)
            for place, confidence in zip(places, confidences, strict=True)
        }
        drafted, reach = len(self._confidences.get(places[0], ())), sum(reaches.values())
        if drafted and not self._pays(drafted, reach / self.rows):
            return False
        self._reach |= reaches
        for place, confidence in zip(places, confidences, strict=True):
            self._confidences.setdefault(place, []).append(confidence)
        return True

    def _pays(self, drafted: int, gain: float) -> bool:
        """Whether some longer draft does, if its next token is expected to gain so much."""
        now, *later = self.prices[drafted:]
        gains = accumulate(gain * self.rate**more for more in range(len(later)))
        pays = any(gain > price - now for gain, price in zip(gains, later, strict=True))
        return not self.on_any_rank(not pays)

    def learn(self, accepted: Sequence[int]) -> None:
        for place, confidences in self._confidences.items():
            self.calibration.learn(confidences, accepted[place])
