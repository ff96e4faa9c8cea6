"""Speculative decoding: draft, verify in one target step, keep what is accepted."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import accumulate, zip_longest
from statistics import fmean
from time import perf_counter

import torch
import torch.nn.functional as F
from torch import Tensor

from specfx.decode.acceptance import Acceptance, Match
from specfx.decode.draft_length import BatchState, DraftLength, Outcome
from specfx.decode.drafters.base import Drafter, Proposal
from specfx.decode.drafters.ngram import Lookup
from specfx.decode.results import Stats
from specfx.decode.rows import Rows
from specfx.decode.sequence import SeqState
from specfx.decode.steps.cache import BatchCache
from specfx.decode.steps.runner import ModelRunner, StepOutput
from specfx.decode.verdicts import Judge
from specfx.decode.whole_rounds import Verdicts, WholeRounds
from specfx.errors import SpecfxError
from specfx.ir.devices import upload
from specfx.ir.sampling import BAD_ROW
from specfx.parallel.communicator import Communicator

# A head that fits its target has most first drafts accepted, and one that does not has almost none.
COLLAPSED, _ENOUGH_DRAFTS = 0.1, 5

Progress = list[tuple[SeqState, list[int]]]  # the tokens that each sequence has just gained
Pieces = dict[SeqState, list[int]]  # the tokens of prompts that a round reads
States = list[Tensor] | None  # the tapped ones, of each sequence


class BadLogits(SpecfxError):
    """No token can be chosen from the target's logits."""


@dataclass
class Loop:
    """Decodes a flowing batch: a finished row goes to a waiting prompt in the next round.

    Between rounds, the target's cache has all but the last token of each answer that has begun.
    """

    target: ModelRunner
    drafter: Drafter | None
    length: DraftLength
    stats: Stats = field(default_factory=Stats)
    ranks: Communicator = field(default_factory=Communicator)
    acceptance: Acceptance = field(default_factory=Match)
    clock: Callable[[], float] = perf_counter
    lookup: Lookup | None = None  # may go ahead of the drafter
    whole_rounds: WholeRounds | None = None
    max_rows: int = sys.maxsize
    in_step: bool = False  # whether all prompts are read in one round, for a guide that they share
    may_reuse: Callable[[], bool] = lambda: True
    users_code: Callable[[], AbstractContextManager[None]] = nullcontext
    _first_drafts: int = 0  # of the drafter's own
    _first_accepted: int = 0
    _rounds_off: int = 0
    _why_off: str = ""
    _outgrown: bool = False
    _is_clipped: bool = False

    def new_rows(self, reuses: bool = False) -> Rows:
        drafters = [*filter(None, (self.drafter, self.lookup))]
        drafts = self.length.most if self.drafter else 0
        return Rows(self.target, drafters, drafts, self.ranks, reuses)

    def run(self, sequences: Iterable[SeqState], rows: Rows | None = None) -> Iterator[Progress]:
        """Between rounds, the caller may stop any sequence."""
        rows, waiting, active = rows or self.new_rows(), deque(sequences), list[SeqState]()
        while True:
            for ended in (sequence for sequence in active if not sequence.room):
                rows.release(ended)
            active[:] = (sequence for sequence in active if sequence.room)
            if not (active or _has_next(waiting)):
                return
            yield self._round(rows, active, waiting)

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
    def _round(self, rows: Rows, active: list[SeqState], waiting: deque[SeqState]) -> Progress:
        started, decoding = self.clock(), [sequence for sequence in active if sequence.has_begun]
        is_reading = len(decoding) < len(active) or self._may_admit(active, waiting)
        backlog = self.drafter.backlog(decoding) if self.drafter else 0
        room = max((sequence.room for sequence in decoding), default=0)
        slowest = () if waiting else tuple(at for at, s in enumerate(decoding) if s.room == room)
        batch = BatchState(len(decoding), room, backlog, is_reading, slowest)
        whole = None if is_reading else self.whole_rounds
        whole = whole if whole and whole.takes(decoding, rows.cache) else None
        proposal, is_looked_up = self._draft(decoding, batch, may_chain=whole is not None)
        drafted, verified = self.clock(), len(decoding) + sum(proposal.counts)

        pieces = self._pieces(rows, active, waiting, verified) if is_reading else {}
        if verdicts := whole and whole.run(rows.cache, decoding, proposal):
            progress, accepted = self._take(rows.cache, decoding, proposal, verdicts)
        else:
            progress, accepted = self._step(rows.cache, decoding, proposal, pieces)

        if proposal.chain and self.drafter:  # no clock tells its steps from the target's
            cost = self.drafter.relative_cost * max(proposal.counts)
            drafted += (self.clock() - drafted) * cost / (1 + cost)
        seconds, read = self.clock() - drafted, sum(map(len, pieces.values()))
        reading = seconds * read / (read + verified)
        if decoding:
            outcome = Outcome(proposal.counts, accepted, drafted - started, seconds, is_looked_up)
            if not (verdicts and verdicts.was_recorded):
                self.length.record(batch, outcome)
            if self.lookup:
                self.lookup.learn()
            self._count(outcome)
            self.stats.decode_seconds += self.clock() - started - reading
        self.stats.prefill_seconds += reading
        return progress

    def _may_admit(self, active: list[SeqState], waiting: deque[SeqState]) -> bool:
        return len(active) < self.max_rows and _has_next(waiting)

    def _pieces(
        self, rows: Rows, active: list[SeqState], waiting: deque[SeqState], taken: int
    ) -> Pieces:
        """Fill the step with prompts, in their order. One is admitted only when its turn comes."""
        most = self.target.round_tokens
        budget = sys.maxsize if self.in_step else max(most - taken, most // 2)
        unread, pieces = [sequence for sequence in active if not sequence.has_begun], Pieces()
        while budget and (unread or self._may_admit(active, waiting)):
            sequence = unread.pop(0) if unread else waiting.popleft()
            if sequence not in active:
                self.stats.num_reused_tokens += rows.admit(sequence, self.max_rows, self.may_reuse)
                active.append(sequence)
            first = rows.cache.lengths[sequence.row]
            pieces[sequence] = sequence.tokens[first : first + budget]
            budget -= len(pieces[sequence])
        return pieces

    def _draft(
        self, decoding: list[SeqState], batch: BatchState, may_chain: bool
    ) -> tuple[Proposal, bool]:
        """And whether it was looked up."""
        if not decoding:
            return self._no_drafts(decoding), False
        length = self.length.choose(batch)
        looked_up = self._look_up(decoding, batch)
        return looked_up or self._propose(decoding, length, may_chain), looked_up is not None

    def _look_up(self, active: list[SeqState], batch: BatchState) -> Proposal | None:
        """A copy of earlier text, where that is a better bet than the drafter's round."""
        if self.lookup is None:
            return None
        by_row = batch.deciding(self.lookup.chances(active, self.length.most))
        if not (chances := [*map(fmean, zip_longest(*by_row, fillvalue=0.0))]):
            return None
        # All ranks have the same text, but not the same times.
        (length,) = self.ranks.all_reduce_min([self.length.reconsider(batch, chances)])
        if not length:
            return None
        own = self.lookup.propose(active, [min(length, s.room - 1) for s in active])
        return replace(own, tokens=own.tokens.to(self.target.device, non_blocking=True))

    def _propose(self, active: list[SeqState], length: int, may_chain: bool) -> Proposal:
        """The same proposal on every rank, or none on any: a sharded drafter needs them all."""
        if (drafter := self.drafter) is None:
            return self._no_drafts(active)
        stop, wanted = self.length.early_stop, [self._limit(drafter, s, length) for s in active]
        all_may_stop, *limits = self.ranks.all_reduce_min([int(stop is not None), *wanted])
        if not any(limits):
            return self._no_drafts(active)
        if may_chain and len({*limits}) == 1 and (chain := drafter.chain(active, limits[0])):
            unknown = torch.empty(len(active), limits[0], dtype=torch.int64, device="meta")
            return Proposal(limits, unknown, chain=chain)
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

    def _step(
        self, cache: BatchCache, decoding: list[SeqState], proposal: Proposal, pieces: Pieces
    ) -> tuple[Progress, list[int]]:
        """Verify the drafts and read the pieces. Also gives how many drafts each sequence kept."""
        begin = [s for s, new in pieces.items() if cache.lengths[s.row] + len(new) == len(s.tokens)]
        step, counts = self._run_target(cache, decoding, proposal, pieces, begin)
        answered = [*decoding, *begin]
        if begin:
            tokens = F.pad(proposal.tokens, (0, 0, 0, len(begin)))
            proposal = replace(proposal, counts=proposal.counts + [0] * len(begin), tokens=tokens)
        gained = self._judge.gains(step.logits, answered, proposal)
        logprobs = self._judge.logprobs(step.logits, answered, proposal, gained)

        progress = self._extend(answered, gained)
        for (sequence, added), own in zip(progress, logprobs, strict=True):
            sequence.logprobs += own[: len(added)]
        kept = [*map(len, gained[: len(decoding)])]
        self._settle(cache, decoding, pieces, _kept_states(step.states, counts, kept))
        return progress, [count - 1 for count in kept]

    def _take(
        self, cache: BatchCache, decoding: list[SeqState], proposal: Proposal, verdicts: Verdicts
    ) -> tuple[Progress, list[int]]:
        """As `_step`, after a whole round."""
        gained = self._judge.read(verdicts.table)
        progress, kept = self._extend(decoding, gained), [*map(len, gained)]
        counts = [count + 1 for count in proposal.counts]
        self._settle(cache, decoding, {}, _kept_states(verdicts.states, counts, kept))
        return progress, [count - 1 for count in kept]

    @property
    def _judge(self) -> Judge:
        return Judge(self.acceptance, self.target.spec.vocabulary, self.ranks, self.users_code)

    def _extend(self, answered: list[SeqState], gained: list[list[int]]) -> Progress:
        progress = [(s, _extended(s, tokens)) for s, tokens in zip(answered, gained, strict=True)]
        self.stats.num_new_tokens += sum(len(added) for _, added in progress)
        return progress

    def _settle(
        self, cache: BatchCache, decoding: list[SeqState], pieces: Pieces, states: States
    ) -> None:
        """Undo the rejected drafts, and show the drafter what is left."""
        sound = [sequence for sequence in decoding if not sequence.error]
        cache.roll_back([s.row for s in sound], [len(s.tokens) - 1 for s in sound])
        if self.drafter:
            self.drafter.observe([*decoding, *pieces], states)

    def _run_target(
        self,
        cache: BatchCache,
        decoding: list[SeqState],
        proposal: Proposal,
        pieces: Pieces,
        begin: list[SeqState],
    ) -> tuple[StepOutput, list[int]]:
        """And each row's count of tokens. Only the pieces that `begin` an answer get logits."""
        device, counts = self.target.device, [count + 1 for count in proposal.counts]
        last = upload([sequence.tokens[-1] for sequence in decoding], device)
        padded = torch.cat([last[:, None], proposal.tokens], dim=1)
        tokens = [row[:count] for row, count in zip(padded, counts, strict=True)]
        tokens += (upload(piece, device) for piece in pieces.values())
        _, *ends = accumulate(map(len, pieces.values()), initial=sum(counts))
        keep = [
            *range(sum(counts)),
            *(e - 1 for s, e in zip(pieces, ends, strict=True) if s in begin),
        ]
        marked = [sequence.row for sequence in begin if sequence.is_kept]
        drafts = proposal.counts + [
            cache.drafts_before_a_mark(len(piece)) if s.row in marked else 0
            for s, piece in pieces.items()
        ]
        rows, counts = [s.row for s in (*decoding, *pieces)], [*map(len, tokens)]
        step = self.target.run(cache, rows, counts, torch.cat(tokens), keep, drafts=drafts)
        for row in marked:
            cache.mark(row)
        return step, counts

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


def _has_next(waiting: deque[SeqState]) -> bool:
    while waiting and not waiting[0].room:
        waiting.popleft()
    return bool(waiting)


def _kept_states(states: Tensor | None, counts: list[int], kept: list[int]) -> States:
    """The rows after those that `kept` speaks of are prompts, and keep all."""
    if states is None:
        return None
    return [own[:count] for own, count in zip_longest(states.split(counts), kept)]


def _extended(sequence: SeqState, tokens: list[int]) -> list[int]:
    """Where no token could be chosen, this sequence ends and the others go on."""
    if tokens[-1] != BAD_ROW:
        return sequence.extend(tokens)
    added = sequence.extend(tokens[:-1])
    if sequence.room:
        advice = "in float16, try bfloat16 or float32"
        sequence.error = (
            f"the target's logits after {len(sequence.tokens)} tokens have a NaN or no finite "
            f"value; {'a logits processor may have banned them all' if sequence.guide else advice}"
        )
    return added
