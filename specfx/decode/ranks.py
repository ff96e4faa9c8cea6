"""The points at which the ranks of a group must agree."""

from typing import Protocol


class Ranks(Protocol):
    """Timings and near ties differ between ranks, so the loop acts only on these answers."""

    def least(self, values: list[int]) -> list[int]:
        """The smallest of each value over all ranks."""

    def leaders(self, values: list[int]) -> list[int]:
        """The first rank's values."""


class OneRank:
    def least(self, values: list[int]) -> list[int]:
        return values

    def leaders(self, values: list[int]) -> list[int]:
        return values
