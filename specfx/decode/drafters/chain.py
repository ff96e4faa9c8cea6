"""Draft token by token with an EAGLE or MTP head, each step from the state that the last one gave.

Entry `i` of a head's cache pairs the target's state at position `i` with token `i + 1`. Entries
made from the head's own states are dropped after each round, and the accepted ones made anew.
"""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from specfx.decode.confidence import EarlyStop
from specfx.decode.drafters.base import Chain, Proposal
from specfx.decode.drafters.cached import DrafterConfig, TappedDrafter
from specfx.decode.drafters.drafts import Drafts
from specfx.decode.drafters.networks import ChainHead
from specfx.decode.sequence import SeqState
from specfx.decode.steps.runner import ModelRunner
from specfx.ir.devices import upload
from specfx.options import Options


class HeadRunner(ModelRunner):
    """Runs a head, for the kept tokens' logits and every token's state for the next step."""

    def _results(self, out: Any, keep: Tensor) -> tuple[Tensor, Tensor]:
        return out.logits[0], out.states


class ChainDrafter(TappedDrafter):
    """Drafts a token in each step. Step `s` runs head `s` modulo their number.

    Only MTP has several. Head `s` reads the whole sequence too: the states that head `s - 1` gave,
    with tokens that lie `s` further on. Its last entries hold drafts, so the next round reads them
    again.
    """

    def __init__(self, modules: list[tuple[Any, ...]], config: DrafterConfig) -> None:
        super().__init__(modules, config)
        self.stops_early = len(modules) == 1  # several heads all draft while they catch up
        self.lookahead = len(modules)

    @staticmethod
    def runners_for(
        head: ChainHead, target: ModelRunner, options: Options
    ) -> tuple[HeadRunner, HeadRunner]:
        """One reads the target's states, and one follows on from the head's own."""
        reader = HeadRunner(head, options, fed=head.tapped_shape)
        is_alike = head.own_shape == head.tapped_shape
        return reader, reader if is_alike else HeadRunner(head, options, fed=head.own_shape)

    def propose(
        self, sequences: list[SeqState], limits: list[int], early_stop: EarlyStop | None = None
    ) -> Proposal:
        heads = len(self._modules)
        width = max(*limits, heads)
        drafts = self._new_drafts(sequences, width)
        places = [place for place, limit in enumerate(limits) if limit]
        states = self._catch_up(sequences, places, drafts)
        for position in range(heads, width):
            if drafts.are_enough(early_stop, places, position - 1):
                break
            going_on = [i for i, place in enumerate(places) if limits[place] > position]
            if len(going_on) < len(places):
                places, states = [places[i] for i in going_on], self._pick(states, going_on)
            _, follower = self._modules[position % heads]
            step = follower.run(
                self.caches[position % heads],
                [sequences[place].row for place in places],
                [1] * len(places),
                drafts.column(places, position - 1),
                list(range(len(places))),
                states,
                drafts=[1] * len(places),
            )
            drafts.choose(step.logits, [(place, position) for place in places])
            states = step.states
        return drafts.proposal(limits)

    def chain(self, sequences: list[SeqState], length: int) -> Chain | None:
        rows = [sequence.row for sequence in sequences]
        read, counts = [self._read[row] for row in rows], [*map(self._count_unread, sequences)]
        if self._modules[1:] or max(counts) > self.usual_unread:
            return None
        places = self._places_of_chain(rows, read, counts, length)
        known = [t for s, at in zip(sequences, read, strict=True) for t in s.tokens[at + 1 :]]
        last = [end - 1 for end in accumulate(counts)]
        users = [(runner, self.caches[0]) for runner in self._modules[0][:length]]
        return Chain(self._run_chain, [known, last, *places], [self._take(sequences)], users)

    def _run_chain(self, tokens: Tensor, keep: Tensor, *rest: Any) -> list[Tensor]:
        *steps, states, choose = rest
        drafts = list[Tensor]()
        for step, places in enumerate(steps):
            runner = self._modules[0][step > 0]
            logits, states = runner.launch(self.caches[0], [tokens, places, keep, states])
            drafts.append(tokens := choose(logits, step))
            states, keep = states[keep], torch.arange(len(tokens), device=tokens.device)
        return drafts

    def _catch_up(self, sequences: list[SeqState], places: list[int], drafts: Drafts) -> Any:
        """Draft one token with each head, and return each sequence's last state."""
        drafting = [sequences[place] for place in places]
        rows, counts = [s.row for s in drafting], list(map(self._count_unread, drafting))
        read, last = [self._read[row] for row in rows], [end - 1 for end in accumulate(counts)]
        known = [s.tokens[first + 1 :] for s, first in zip(drafting, read, strict=True)]
        tokens = upload([token for row in known for token in row], self._device)
        states: Any = self._take(drafting, again=len(self._modules) - 1)
        for position, ((reader, _), cache) in enumerate(
            zip(self._modules, self.caches, strict=True)
        ):
            if position:
                tokens = tokens.roll(-1)
                tokens[upload(last, self._device)] = drafts.column(places, position - 1)
            cache.roll_back(rows, read)
            step = reader.run(cache, rows, counts, tokens, last, states)
            drafts.choose(step.logits, [(place, position) for place in places])
            states = step.states
        return self._pick(states, last)

    def _pick(self, states: Tensor, rows: list[int]) -> Tensor:
        if len(rows) == 1:
            return states.narrow(0, rows[0], 1)
        return torch.index_select(states, 0, upload(rows, self._device))
