"""The points at which the ranks of a group must agree."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

from torch import Tensor

from specfx.ir.errors import ArgumentError, RankError, SpecfxError, summarise


class Ranks(Protocol):
    """Timings and near ties differ between ranks, so the loop acts only on these answers."""

    def least(self, values: list[int]) -> list[int]:
        """The smallest of each value over all ranks."""

    def leaders(self, values: list[int]) -> list[int]:
        """The first rank's values."""

    def leaders_tensor(self, tensor: Tensor) -> Tensor:
        """The first rank's integers, which stay on their device."""

    def everyones(self, value: Any) -> list[Any]:
        """Each rank's value. Too slow for a round, but takes any object."""

    def start_compiling(self) -> None:
        """All ranks are about to compile, so earlier graphs say nothing about the next one."""


class OneRank:
    def least(self, values: list[int]) -> list[int]:
        return values

    def leaders(self, values: list[int]) -> list[int]:
        return values

    def leaders_tensor(self, tensor: Tensor) -> Tensor:
        return tensor

    def everyones(self, value: Any) -> list[Any]:
        return [value]

    def start_compiling(self) -> None:
        pass


def any_rank(ranks: Ranks, condition: bool) -> bool:
    return not ranks.least([int(not condition)])[0]


@contextmanager
def together(ranks: Ranks) -> Iterator[None]:
    """If the block fails on one rank it fails on all, rather than leave them waiting."""
    try:
        yield
    except RankError:
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, SpecfxError) else summarise(error)
        any_rank(ranks, True)
        ranks.everyones((isinstance(error, ArgumentError), cause))
        raise
    for rank, failure in enumerate(ranks.everyones(None) if any_rank(ranks, False) else []):
        if failure:
            raise (ArgumentError if failure[0] else RankError)(f"on rank {rank}: {failure[1]}")


def require_equal(ranks: Ranks, settings: Mapping[str, Any]) -> None:
    first, *others = ranks.everyones(settings)
    for rank, theirs in enumerate(others, start=1):
        if differing := [name for name in first if theirs[name] != first[name]]:
            raise ArgumentError(
                f"every rank needs the same {differing[0]}, but ranks 0 and {rank} differ"
            )
