"""A round as one function of a few tensors, which a device replays as one graph.

The host first does all its part: it lengthens the caches, and works out each step's places.
"""

from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from specfx.backend.replay import Recordings
from specfx.decode.acceptance import Acceptance, Match
from specfx.decode.choices import Stream, best_tokens, needs_only_the_sampler
from specfx.decode.drafters.base import Chain, Proposal
from specfx.decode.sampler import INTEGER_SETTINGS, checked_setting, sample
from specfx.decode.sequence import SeqState
from specfx.decode.steps.cache import BatchCache
from specfx.decode.steps.compiled_model import CompiledModel
from specfx.decode.steps.replays import count_replay
from specfx.decode.steps.runner import ModelRunner
from specfx.lowering.direct import accept_drafts

MAX_ROWS = 4  # more have many sizes of round, and keep the device busy between its launches
_SIGHTS = 3  # of a size, before it is recorded
_REAL_SETTINGS = ("temperature", "top_p", "min_p")


@dataclass(frozen=True)
class Verdicts:
    table: Tensor  # for each sequence: the number of kept drafts, the next token, and the drafts
    states: Tensor | None
    was_recorded: bool  # in this round, whose time so says nothing


class WholeRounds:
    def __init__(self, target: ModelRunner, acceptance: Acceptance) -> None:
        self._target, self._acceptance = target, acceptance
        self._recordings = Recordings(target.reporter.decline_loudly)

    def takes(self, sequences: list[SeqState], cache: BatchCache) -> bool:
        is_plain = all(
            needs_only_the_sampler(each) and not each.guide and each.num_logprobs is None
            for each in sequences
        )
        must_match = isinstance(self._acceptance, Match) or _are_greedy(sequences)
        has_graphs = self._target.epoch(cache) is not None
        return has_graphs and 0 < len(sequences) <= MAX_ROWS and is_plain and must_match

    def run(self, cache: BatchCache, sequences: list[SeqState], proposal: Proposal) -> Verdicts:
        device, chain = self._target.device, proposal.chain
        round_, inputs = _Round.of(self._target, cache, sequences, proposal)
        users = [*(chain.users if chain else ()), (self._target, cache)]
        epochs = tuple(runner.epoch(own) for runner, own in users)
        key = round_.key, epochs, tuple((each.shape, each.stride()) for each in inputs)
        if replayed := self._recordings.replay(key, inputs, device):
            (table, states), calls = replayed
            for call in calls:
                count_replay(*call)
            return Verdicts(table, states, False)

        results = round_(*(each.to(device, non_blocking=True) for each in inputs))
        sights = 0 if None in epochs else self._recordings.count_sight(key)
        is_due = sights >= _SIGHTS and epochs == tuple(r.epoch(c) for r, c in users)
        runners = {runner for runner, _ in users}
        return Verdicts(*results, is_due and self._record(key, round_, inputs, runners))

    def _record(
        self, key: Hashable, round_: "_Round", inputs: list[Tensor], runners: set[CompiledModel]
    ) -> bool:
        def run(*own: Tensor) -> Any:
            with ExitStack() as stack:
                watched = [stack.enter_context(each.reporter.watching()) for each in runners]
                results = round_(*own)
            reports = [call.report for calls in watched for call in calls]
            return results, [(report, report.forward_context) for report in reports]

        return self._recordings.record(key, run, inputs, self._target.device)


def _are_greedy(sequences: list[SeqState]) -> bool:
    return not any(each.sampling.temperature for each in sequences)


@dataclass(frozen=True)
class _Round:
    """It takes all integers in a row, the sampler's other settings, and the drafter's tensors.

    Without a chain, the drafter's one tensor is its drafts.
    """

    target: ModelRunner
    cache: BatchCache
    chain: Chain | None
    shapes: tuple[torch.Size, ...]  # of the tables of integers
    is_greedy: bool

    @staticmethod
    def of(
        target: ModelRunner, cache: BatchCache, sequences: list[SeqState], proposal: Proposal
    ) -> tuple["_Round", list[Tensor]]:
        chain, counts, width = proposal.chain, proposal.counts, proposal.tokens.shape[1] + 1
        slots = [(at, offset) for at, count in enumerate(counts) for offset in range(count + 1)]
        settings = [_settings_of(sequences[at], offset) for at, offset in slots]
        rows = [sequence.row for sequence in sequences]
        tables: list[Sequence[Any]] = [
            [[sequence.tokens[-1]] for sequence in sequences],
            [at * width + offset for at, offset in slots],
            cache.append_on_host(rows, [count + 1 for count in counts], counts),
            counts,
            [[own[name] for own in settings] for name in INTEGER_SETTINGS],
            *(chain.tables if chain else ()),
        ]
        integers = [torch.tensor(table, dtype=torch.int64, device="cpu") for table in tables]
        reals = [[own[name] for own in settings] for name in _REAL_SETTINGS]
        inputs = [
            torch.cat([table.flatten() for table in integers]),
            torch.tensor(reals, dtype=torch.float64, device="cpu"),
            *(chain.tensors if chain else [proposal.tokens]),
        ]
        shapes = tuple(table.shape for table in integers)
        return _Round(target, cache, chain, shapes, _are_greedy(sequences)), inputs

    @property
    def key(self) -> Hashable:
        return self.shapes, self.is_greedy, self.chain and self.chain.run

    def __call__(self, integers: Tensor, reals: Tensor, *tensors: Tensor) -> tuple[Tensor, Any]:
        parts = integers.split([shape.numel() for shape in self.shapes])
        last, picks, places, counts, whole, *tables = map(Tensor.view, parts, self.shapes)
        settings = dict(zip((*INTEGER_SETTINGS, *_REAL_SETTINGS), (*whole, *reals), strict=True))

        def choose(logits: Tensor, slots: slice = slice(None)) -> Tensor:
            if self.is_greedy:
                return best_tokens(logits)
            own = {name: column[slots] for name, column in settings.items()}
            return sample(logits, **own, stream=Stream.SHARED.value)

        def draft(logits: Tensor, step: int) -> Tensor:
            slots = slice(step, None, len(picks) // len(last))  # a chain's rows are equally long
            return choose(logits[:, : self.target.spec.vocabulary], slots).clamp(min=0)

        chain = self.chain
        drafts = torch.stack(chain.run(*tables, *tensors, draft), 1) if chain else tensors[0]
        tokens = torch.cat([last, drafts], 1).flatten()[picks]
        keep = torch.arange(len(tokens), device=tokens.device)
        logits, states = self.target.launch(self.cache, [tokens, places, keep])
        return torch.cat([accept_drafts(choose(logits), drafts, counts), drafts], 1), states


def _settings_of(sequence: SeqState, offset: int) -> dict[str, Any]:
    """The sampler's, after so many drafts. Drafter and target draw with the same noise there."""
    own = vars(sequence.sampling) | {"position": len(sequence.tokens) + offset}
    return {
        name: checked_setting(name, own[name] or 0) for name in (*INTEGER_SETTINGS, *_REAL_SETTINGS)
    }
