"""The points at which the ranks of a group must agree."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

from torch import Tensor

from specfx.parallel.sameness import require_same


class Ranks(Protocol):
    """Timings and near ties differ between ranks, so the loop acts only on these answers."""

    def call(self) -> AbstractContextManager[None]:
        """Other threads wait for this block. An error ends it on all ranks that are still in it."""

    def callback(self) -> AbstractContextManager[None]:
        """Within a call, around the user's code, for whose inputs the call does not answer."""

    def barrier(self) -> None:
        """Wait for all ranks."""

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
    def call(self) -> AbstractContextManager[None]:
        return nullcontext()

    def callback(self) -> AbstractContextManager[None]:
        return nullcontext()

    def barrier(self) -> None:
        pass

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
    with ranks.call():
        yield
        ranks.barrier()


def require_equal(ranks: Ranks, settings: Mapping[str, Any]) -> None:
    with ranks.call():
        require_same(ranks.everyones(settings))
