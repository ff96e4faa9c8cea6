"""Draft with a small language model that has the target's tokenizer."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from specfx.decode.confidence import EarlyStop
from specfx.decode.drafters.base import Chain, Proposal
from specfx.decode.drafters.cached import CachedDrafter, DrafterConfig
from specfx.decode.sequence import SeqState
from specfx.decode.steps.runner import ModelRunner
from specfx.ir.devices import upload


class ModelDrafter(CachedDrafter):
    stops_early = True
    usual_unread = 2  # its own last draft, and the target's token

    def __init__(self, runner: ModelRunner, config: DrafterConfig) -> None:
        super().__init__([runner], config)
        self._runner = runner

    def propose(
        self, sequences: list[SeqState], limits: list[int], early_stop: EarlyStop | None = None
    ) -> Proposal:
        drafts = self._new_drafts(sequences, max(limits))
        for position in range(max(limits)):
            places = [place for place, limit in enumerate(limits) if limit > position]
            drafting = [sequences[place] for place in places]
            if position == 0:
                logits = self._catch_up(drafting)
            else:
                last, ones = drafts.column(places, position - 1), [1] * len(places)
                logits = self._read_tokens(drafting, ones, last, drafts=ones)
            drafts.choose(logits, [(place, position) for place in places])
            if drafts.are_enough(early_stop, places, position):
                break
        return drafts.proposal(limits)

    def chain(self, sequences: list[SeqState], length: int) -> Chain | None:
        rows = [sequence.row for sequence in sequences]
        read, counts = [self._read[row] for row in rows], [*map(self._count_unread, sequences)]
        if max(counts) > self.usual_unread or self._with_a_prompt_to_mark(sequences):
            return None
        places = self._places_of_chain(rows, read, counts, length)
        self._read.update({row: n + length - 1 for row, n in zip(rows, counts, strict=True)})
        unread = [token for s, at in zip(sequences, read, strict=True) for token in s.tokens[at:]]
        last = [end - 1 for end in accumulate(counts)]
        users = [(self._runner, self.caches[0])]
        return Chain(self._run_chain, [unread, last, *places], (), users)

    def _run_chain(self, tokens: Tensor, keep: Tensor, *rest: Any) -> list[Tensor]:
        *steps, choose = rest
        drafts = list[Tensor]()
        for step, places in enumerate(steps):
            tokens = tokens.clamp(max=self._runner.spec.vocabulary - 1)
            logits, _ = self._runner.launch(self.caches[0], [tokens, places, keep])
            drafts.append(tokens := choose(logits, step))
            keep = torch.arange(len(tokens), device=tokens.device)
        return drafts

    def observe(self, sequences: list[SeqState], states: list[Tensor] | None) -> None:
        for sequence in sequences:  # its last token is the target's, in place of any rejected draft
            self._read[sequence.row] = min(self._read[sequence.row], len(sequence.tokens) - 1)

    def _catch_up(self, sequences: list[SeqState]) -> Tensor:
        rows = [sequence.row for sequence in sequences]
        self.caches[0].roll_back(rows, [self._read[row] for row in rows])
        if new := self._with_a_prompt_to_mark(sequences):
            self._read_prompts(new)
        return self._read_to(sequences, [len(sequence.tokens) for sequence in sequences])

    def _with_a_prompt_to_mark(self, sequences: list[SeqState]) -> list[SeqState]:
        kept = (s for s in sequences if s.is_kept and self.caches[0].is_recurrent)
        return [sequence for sequence in kept if self._read[sequence.row] < sequence.prompt_length]

    def _read_prompts(self, sequences: list[SeqState]) -> None:
        """In a step of their own, so that their ends can be marked as the target's are."""
        (cache,), ends = self.caches, [sequence.prompt_length for sequence in sequences]
        drafts = [
            cache.drafts_before_a_mark(s.prompt_length - self._read[s.row]) for s in sequences
        ]
        self._read_to(sequences, ends, drafts)
        for sequence in sequences:
            cache.mark(sequence.row)

    def _read_to(
        self, sequences: list[SeqState], ends: list[int], drafts: Sequence[int] = ()
    ) -> Tensor:
        unread = [s.tokens[self._read[s.row] : end] for s, end in zip(sequences, ends, strict=True)]
        tokens = upload([token for row in unread for token in row], self._device)
        return self._read_tokens(sequences, [len(row) for row in unread], tokens, drafts)

    def _read_tokens(
        self, sequences: list[SeqState], counts: list[int], tokens: Tensor, drafts: Sequence[int]
    ) -> Tensor:
        """The logits after each sequence's last token."""
        rows = [sequence.row for sequence in sequences]
        for row, count in zip(rows, counts, strict=True):
            self._read[row] += count
        tokens = tokens.clamp(max=self._runner.spec.vocabulary - 1)
        last = [end - 1 for end in accumulate(counts)]
        return self._runner.run(self.caches[0], rows, counts, tokens, last, drafts=drafts).logits
