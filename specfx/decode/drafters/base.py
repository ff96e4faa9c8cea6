"""What the loop asks of a drafter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from specfx.decode.confidence import EarlyStop
from specfx.decode.sequence import SeqState
from specfx.decode.steps.cache import BatchCache
from specfx.decode.steps.compiled_model import CompiledModel
from specfx.decode.steps.taps import Tap


@dataclass(frozen=True)
class Chain:
    """A round's draft steps, of which the host has done its part and the device nothing yet.

    `run(*tables, *tensors, choose)` gives each step's tokens, and reads nothing else that changes.
    It is given each table of integers as a tensor, and `choose(logits, step)` picks tokens.
    """

    run: Callable[..., list[Tensor]]
    tables: Sequence[Sequence[Any]]
    tensors: Sequence[Tensor]
    users: Sequence[tuple[CompiledModel, BatchCache]]


@dataclass(frozen=True)
class Proposal:
    """Draft tokens for each sequence of a round.

    `counts` lives on the host, so that finding out whether there are drafts costs no
    synchronisation with the device.
    """

    counts: list[int]
    tokens: Tensor  # [sequences, max(counts)]; a row's entries past its count are ignored
    probabilities: Tensor | None = None  # [sequences, max(counts), vocabulary]; None: certain
    logits: tuple[Tensor, ...] = ()  # of each of the drafter's steps, for inspection
    chain: Chain | None = None  # that is still to make the tokens


class Drafter(ABC):
    """Guesses next tokens. Whatever it proposes, the output stays the target's own."""

    taps: tuple[Tap, ...] = ()  # which of the target's hidden states `observe` receives
    relative_cost: float = 0.0  # a first guess at one draft token's cost, in target steps
    max_length: int | None = None  # longer sequences get no drafts
    block: int | None = None  # if it drafts this many tokens in one step, and no more
    stops_early: bool = False  # if it asks an `EarlyStop` after each token
    reads_targets_cache: bool = False  # if it needs the cache that `start` shows it
    lookahead: int = 0  # what it holds for a token depends on this many later ones
    caches: Sequence[BatchCache] = ()

    def start(self, target_cache: BatchCache, most_drafts: int) -> None:  # noqa: B027
        """Begin without any row. No limit that `propose` gets will be above `most_drafts`."""

    def stop(self) -> None:  # noqa: B027
        """Give back the memory of all rows."""

    def admit(self, sequence: SeqState, source: int = 0, length: int = 0) -> None:  # noqa: B027
        """A sequence takes its row. The target skips `length` tokens, which it has in `source`."""

    def reach(self, sequence: SeqState, source: int, length: int) -> int:
        """The most of those tokens that the target may skip, if this drafter is to draft."""
        return length

    def release(self, row: int, keeps: bool) -> None:  # noqa: B027
        """A row's sequence has ended. If it `keeps` its tokens, it may be a `source` later."""

    def nbytes(self) -> int:
        """What it holds of its rows outside its `caches`."""
        return 0

    @abstractmethod
    def propose(
        self, sequences: list[SeqState], limits: list[int], early_stop: EarlyStop | None = None
    ) -> Proposal:
        """Guess up to `limits[i]` next tokens of each sequence. Rounds may have been skipped."""

    def chain(self, sequences: list[SeqState], length: int) -> Chain | None:
        """In place of `propose`, so that drafting and verifying can be one recording."""
        return None

    def observe(self, sequences: list[SeqState], states: list[Tensor] | None) -> None:  # noqa: B027
        """Called after each target step, once the sequences that it has answered have grown.

        With `taps`, `states[i]` is [tokens, taps, features], for the tokens of sequence `i` that
        the target read in this step and kept.
        """

    def backlog(self, sequences: list[SeqState]) -> int:
        """How many tokens it would have to read before it can propose, beyond the usual."""
        return 0
