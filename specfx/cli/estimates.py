"""Measured figures, with how far they can be trusted."""

from collections.abc import Sequence
from itertools import accumulate
from math import comb
from statistics import median
from typing import NamedTuple

ENOUGH_SAMPLES = 6  # the fewest whose extremes hold the true median with 95% confidence
_Z = 1.96


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    @staticmethod
    def median_of(samples: Sequence[float]) -> "Estimate":
        """Between the samples that hold the true median with 95% confidence, or the extremes."""
        ordered, count = sorted(samples), len(samples)
        tails = accumulate(comb(count, below) for below in range(count // 2))
        skipped = max(0, sum(40 * tail <= 2**count for tail in tails) - 1)
        return Estimate(median(ordered), ordered[skipped], ordered[-1 - skipped])

    @staticmethod
    def ratio_of(samples: Sequence[float], others: Sequence[float]) -> "Estimate":
        """The median over pairs that were measured in turns, and so share their noise."""
        return Estimate.median_of([a / b for a, b in zip(samples, others, strict=True)])

    @staticmethod
    def rate_of(runs: Sequence[tuple[float, float]]) -> "Estimate":
        """Of all runs together, between the slowest and the fastest. Each is a gain and a cost."""
        gains, costs = zip(*runs, strict=True)
        rates = [gain / cost for gain, cost in runs]
        return Estimate(sum(gains) / sum(costs), min(rates), max(rates))

    @staticmethod
    def share_of(hits: int, tries: int) -> "Estimate":
        """Within Wilson's interval of 95%."""
        middle = hits + _Z**2 / 2
        reach = _Z * (hits * (tries - hits) / tries + _Z**2 / 4) ** 0.5
        low, high = ((middle + sign * reach) / (tries + _Z**2) for sign in (-1, 1))
        return Estimate(hits / tries, max(0.0, low), min(1.0, high))

    @property
    def spread(self) -> tuple[float, float]:
        return self.low, self.high

    def over(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value / other.value, self.low / other.high, self.high / other.low)

    def shown(self, decimals: int = 2, unit: str = "") -> str:
        value, low, high = (f"{each:.{decimals}f}" for each in self)
        return f"{value}{unit} ({low}-{high})"
