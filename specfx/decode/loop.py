"""Speculative decoding: draft, verify in one target step, keep what is accepted."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate
from time import perf_counter

import torch
from torch import Tensor

from specfx.decode.acceptance import Acceptance, Match
from specfx.decode.choices import Choices, Slot
from specfx.decode.draft_length import BatchState, DraftLength, Outcome
from specfx.decode.drafters.base import Drafter, Proposal
from specfx.decode.drafters.ngram import Lookup
from specfx.decode.results import Stats
from specfx.decode.sequence import SeqState
from specfx.decode.steps.cache import BatchCache
from specfx.decode.steps.runner import ModelRunner
from specfx.errors import SpecfxError
from specfx.ir.devices import upload
from specfx.ir.sampling import BAD_ROW
from specfx.parallel.communicator import Communicator

# A head that fits its target has most first drafts accepted, and one that does not has almost none.
COLLAPSED, _ENOUGH_DRAFTS = 0.1, 5

Progress = list[tuple[SeqState, list[int]]]  # the tokens that each sequence has just gained


class BadLogits(SpecfxError):
    """No token can be chosen from the target's logits."""


@dataclass
class Loop:
    """Decodes batches. Between rounds, the target's cache has all but each one's last token."""

    target: ModelRunner
    drafter: Drafter | None
    length: DraftLength
    stats: Stats = field(default_factory=Stats)
    ranks: Communicator = field(default_factory=Communicator)
    acceptance: Acceptance = field(default_factory=Match)
    clock: Callable[[], float] = perf_counter
    lookup: Lookup | None = None  # may go ahead of the drafter
    _first_drafts: int = 0  # of the drafter's own
    _first_accepted: int = 0
    _rounds_off: int = 0
    _why_off: str = ""
    _outgrown: bool = False
    _is_clipped: bool = False

    def run(self, sequences: list[SeqState]) -> Iterator[Progress]:
        capacities = [sequence.max_length for sequence in sequences]
        drafts = self.length.most if self.drafter else 0
        cache = self.target.new_cache(capacities, drafts)
        for drafter in filter(None, (self.drafter, self.lookup)):
            drafter.start(sequences, drafts)
            drafter.see(cache)
        if active := [sequence for sequence in sequences if sequence.room]:
            yield self._prefill(cache, active)
        while active := [sequence for sequence in active if sequence.room]:
            yield self._round(cache, active)

    def notes(self) -> list[str]:
        """Why there were fewer drafts than the user may expect."""
        notes = []
        if self._rounds_off:
            share = f"{self._rounds_off} of {self.stats.num_rounds} rounds"
            notes.append(f"speculation was off in {share}: {self._why_off}")
        if self.drafter and self._outgrown:
            notes.append(
                f"no drafts beyond the drafter's limit of {self.drafter.max_length} tokens"
            )
        if self.drafter and self._is_clipped:
            notes.append(f"the drafter's block holds {self.drafter.block} draft tokens")
        if self.drafter and self.drafter.taps and self._first_drafts >= _ENOUGH_DRAFTS:
            accepted, drafts = self._first_accepted, self._first_drafts
            if accepted < COLLAPSED * drafts:
                notes.append(
                    f"acceptance has collapsed: {accepted} of {drafts} first drafts. Check the "
                    "head's taps and flags, and that it was trained for this very target; rotating "
                    "or requantising a target changes the states that the head reads"
                )
        return notes

    @torch.inference_mode()
    def _prefill(self, cache: BatchCache, active: list[SeqState]) -> Progress:
        started = self.clock()
        counts = [len(sequence.tokens) for sequence in active]
        tokens = upload([t for sequence in active for t in sequence.tokens], self.target.device)
        last = [end - 1 for end in accumulate(counts)]
        step = self.target.run(cache, [s.row for s in active], counts, tokens, keep=last)
        gained = self._accept(step.logits, active, self._no_drafts(active))
        states = None if step.states is None else list(step.states.split(counts))
        progress = self._commit(active, gained, states)
        self.stats.prefill_seconds += self.clock() - started
        return progress

    @torch.inference_mode()
    def _round(self, cache: BatchCache, active: list[SeqState]) -> Progress:
        started = self.clock()
        backlog = self.drafter.backlog(active) if self.drafter else 0
        batch = BatchState(len(active), max(sequence.room for sequence in active), backlog)
        length = self.length.choose(batch)
        looked_up = self._look_up(active, batch)
        proposal = looked_up or self._propose(active, length)
        drafted = self.clock()

        gained, states = self._verify(cache, active, proposal)
        progress = self._commit(active, gained, states)
        going_on = [sequence for sequence in active if sequence.room]
        cache.roll_back([s.row for s in going_on], [len(s.tokens) - 1 for s in going_on])

        accepted = [len(tokens) - 1 for tokens in gained]
        seconds = drafted - started, self.clock() - drafted
        outcome = Outcome(proposal.counts, accepted, *seconds, looked_up is not None)
        self.length.record(batch, outcome)
        if self.lookup:
            self.lookup.learn()
        self._count(outcome)
        self.stats.decode_seconds += self.clock() - started
        return progress

    def _look_up(self, active: list[SeqState], batch: BatchState) -> Proposal | None:
        """A copy of earlier text, where that is a better bet than the drafter's round."""
        if not (self.lookup and (chances := self.lookup.chances(active, self.length.most))):
            return None
        # All ranks have the same text, but not the same times.
        (length,) = self.ranks.all_reduce_min([self.length.reconsider(batch, chances)])
        if not length:
            return None
        own = self.lookup.propose(active, [min(length, s.room - 1) for s in active])
        return replace(own, tokens=own.tokens.to(self.target.device, non_blocking=True))

    def _propose(self, active: list[SeqState], length: int) -> Proposal:
        """The same proposal on every rank, or none on any: a sharded drafter needs them all."""
        if (drafter := self.drafter) is None:
            return self._no_drafts(active)
        stop, wanted = self.length.early_stop, [self._limit(drafter, s, length) for s in active]
        all_may_stop, *limits = self.ranks.all_reduce_min([int(stop is not None), *wanted])
        if not any(limits):
            return self._no_drafts(active)
        if stop:
            stop.on_any_rank = self.ranks.stage.any
        own = drafter.propose(active, limits, stop if all_may_stop else None)
        counts = self.ranks.all_reduce_min(own.counts)
        # A sharded target would blend the ranks' tokens if theirs differed at a near tie.
        tokens = self.ranks.broadcast_tensor(own.tokens[:, : max(counts)])
        tokens = tokens.to(self.target.device, non_blocking=tokens.is_cpu)
        return replace(own, counts=counts, tokens=tokens)

    def _no_drafts(self, active: list[SeqState]) -> Proposal:
        tokens = torch.empty(len(active), 0, dtype=torch.int64, device=self.target.device)
        return Proposal([0] * len(active), tokens)

    def _limit(self, drafter: Drafter, sequence: SeqState, length: int) -> int:
        limit = min(length, sequence.room - 1)  # the target adds a token of its own
        if drafter.block and limit > drafter.block:
            limit, self._is_clipped = drafter.block, True
        if limit and drafter.max_length is not None:
            limit = max(0, min(limit, drafter.max_length - len(sequence.tokens)))
            self._outgrown |= not limit
        return limit

    def _verify(
        self, cache: BatchCache, active: list[SeqState], proposal: Proposal
    ) -> tuple[list[list[int]], list[Tensor] | None]:
        """Each sequence's accepted drafts and the target's next token, and their tapped states."""
        counts = [count + 1 for count in proposal.counts]
        last = upload([[sequence.tokens[-1]] for sequence in active], self.target.device)
        padded = torch.cat([last, proposal.tokens], dim=1)
        tokens = torch.cat([row[:count] for row, count in zip(padded, counts, strict=True)])
        rows, keep = [sequence.row for sequence in active], list(range(len(tokens)))
        step = self.target.run(cache, rows, counts, tokens, keep, drafts=proposal.counts)
        gained = self._accept(step.logits, active, proposal)
        if step.states is None:
            return gained, None
        by_row = step.states.split(counts)
        return gained, [states[: len(new)] for states, new in zip(by_row, gained, strict=True)]

    def _accept(
        self, logits: Tensor, active: list[SeqState], proposal: Proposal
    ) -> list[list[int]]:
        table = torch.cat([self._verdicts(logits, active, proposal), proposal.tokens], dim=1)
        if not table.is_cpu:  # a rank that has failed would leave this device waiting for ever
            self.ranks.barrier()
        # The round's one transfer to the host.
        numbers, width = self.ranks.broadcast(table.flatten().tolist()), table.shape[1]
        rows = (numbers[start : start + width] for start in range(0, len(numbers), width))
        return [[*drafts[:kept], following] for kept, following, *drafts in rows]

    def _verdicts(self, logits: Tensor, active: list[SeqState], proposal: Proposal) -> Tensor:
        """For each sequence, the number of drafts that it keeps, and the token that follows."""
        if not logits.shape[1]:  # the last pipeline stage has them
            return proposal.tokens.new_zeros((len(active), 2))
        slots = [
            Slot(sequence, drafts[:offset])
            for sequence, drafts, count in zip(
                active, proposal.tokens, proposal.counts, strict=True
            )
            for offset in range(count + 1)
        ]
        vocabulary = max(self.target.spec.vocabulary, logits.shape[1])  # some ids it only reads
        return self.acceptance.verify(Choices(logits, slots, vocabulary), proposal)

    def _commit(
        self, active: list[SeqState], gained: list[list[int]], states: list[Tensor] | None
    ) -> Progress:
        progress = [(s, _extend(s, tokens)) for s, tokens in zip(active, gained, strict=True)]
        self.stats.num_new_tokens += sum(len(tokens) for _, tokens in progress)
        if self.drafter:
            self.drafter.observe(active, states)
        return progress

    def _count(self, outcome: Outcome) -> None:
        stats, by_position = self.stats, self.stats.num_accepted_by_position
        stats.num_rounds += 1
        stats.num_drafts += sum(count > 0 for count in outcome.drafted)
        stats.num_draft_tokens += sum(outcome.drafted)
        by_position += [0] * (max(outcome.drafted) - len(by_position))
        for position in range(max(outcome.accepted)):
            by_position[position] += sum(count > position for count in outcome.accepted)
        if outcome.is_looked_up:
            return
        self._first_drafts += sum(map(bool, outcome.drafted))
        self._first_accepted += sum(map(bool, outcome.accepted))
        if self.length.why_off:
            self._rounds_off += 1
            self._why_off = self.length.why_off


def _extend(sequence: SeqState, tokens: list[int]) -> list[int]:
    """Where no token could be chosen, this sequence ends and the others go on."""
    if tokens[-1] != BAD_ROW:
        return sequence.extend(tokens)
    added = sequence.extend(tokens[:-1])
    if sequence.room:
        sequence.error = (
            f"the target's logits after {len(sequence.tokens)} tokens have a NaN or no finite "
            "value; in float16, try bfloat16 or float32"
        )
    return added
