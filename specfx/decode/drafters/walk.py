"""Draft a block in one step, then choose its tokens in turn, as DSpark and DFlash2 do."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from specfx.decode.confidence import EarlyStop
from specfx.decode.drafters.base import Proposal
from specfx.decode.drafters.block import BlockDrafter, BlockRunner
from specfx.decode.drafters.cached import DrafterConfig
from specfx.decode.drafters.networks import Walk, WalkingHead
from specfx.decode.sequence import SeqState
from specfx.decode.steps.cache import BatchCache, Memory
from specfx.decode.steps.compiled_model import CompiledModel
from specfx.decode.steps.runner import ModelRunner
from specfx.ir.devices import upload
from specfx.options import Options


class WalkRunner(CompiledModel):
    """Runs `walk` on one place of each row's block. It keeps nothing in a cache."""

    def __init__(self, head: WalkingHead, options: Options) -> None:
        super().__init__(head, options, partial(_try, head))
        self.layers = []

    @torch.inference_mode()
    def run(self, cache: BatchCache, *inputs: Tensor) -> Walk:
        return Walk(*self.launch(cache, list(inputs)))

    def _first_step(self) -> None:
        self.run(self.new_cache([]), *_sample(self.model))

    def _forward(
        self, tokens: Tensor, logits: Tensor, states: Tensor, carried: Tensor, *, memory: Memory
    ) -> Any:
        own, carried, confidence = self.model.walk(tokens, logits, states, carried)
        return own, carried.clone(), confidence  # a replayed step cannot return its own input


def _sample(head: WalkingHead) -> list[Tensor]:
    widths = head.draft_vocabulary, head.config.hidden_size, head.memory_features
    floats = (torch.zeros(3, width, dtype=head.dtype, device=head.device) for width in widths)
    return [upload([0] * 3, head.device), *floats]


def _try(head: WalkingHead) -> None:
    head.walk(*_sample(head))


class WalkingDrafter(BlockDrafter):
    def __init__(self, modules: list[tuple[Any, ...]], config: DrafterConfig) -> None:
        super().__init__(modules, config)
        self._walker: WalkRunner = modules[0][1]
        self.stops_early = self._walker.model.is_confident

    @staticmethod
    def runners_for(head: Any, target: ModelRunner, options: Options) -> tuple[CompiledModel, ...]:
        return BlockRunner(head, options), WalkRunner(head, options)

    def propose(
        self, sequences: list[SeqState], limits: list[int], early_stop: EarlyStop | None = None
    ) -> Proposal:
        places = [place for place, limit in enumerate(limits) if limit]
        drafting = [sequences[place] for place in places]
        logits, states = (x.unflatten(0, (-1, self.block)) for x in self._run_block(drafting))
        drafts = self._new_drafts(sequences, max(limits))
        memory = states.new_zeros((len(places), self._walker.model.memory_features))
        for position in range(max(limits)):
            # A column that is not yet chosen holds each sequence's last token.
            previous = drafts.column(places, max(0, position - 1))
            inputs = previous, logits[:, position], states[:, position], memory
            own, memory, confidence = self._walker.run(self.caches[0], *inputs)
            rows = [row for row, place in enumerate(places) if limits[place] > position]
            if early_stop and confidence is not None:
                chances = confidence.nan_to_num().tolist()
                if not early_stop.wants_next([places[r] for r in rows], [chances[r] for r in rows]):
                    return drafts.proposal([min(limit, position) for limit in limits])
            own = own if len(rows) == len(places) else own[upload(rows, self._device)]
            drafts.choose(own, [(places[row], position) for row in rows])
        return drafts.proposal(limits)
