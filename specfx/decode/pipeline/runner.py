"""Run one pipeline stage of the target, in step with the others."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from specfx.decode.pipeline.plan import PipelineStage
from specfx.decode.pipeline.stand_ins import stand_ins_for
from specfx.decode.steps.cache import BatchCache, Memory
from specfx.decode.steps.overrides import replaced
from specfx.decode.steps.runner import ModelRunner, StepOutput, joined
from specfx.decode.steps.step import CachedStep, call_packed
from specfx.decode.steps.taps import FINAL, Tap, layer_of
from specfx.ir.comm import collectives
from specfx.ir.comm.channel import channel_of
from specfx.ir.comm.transport import rows_per_rank
from specfx.ir.devices import upload
from specfx.options import Options
from specfx.parallel.communicator import Communicator
from specfx.parallel.replication import sharding_group


class StageRunner(ModelRunner):
    """Only the last stage's results have logits and tapped states.

    A stage hands on [tokens, 1 + taps, features]: its hidden states, and the taps so far.
    """

    def __init__(
        self,
        model: Any,
        options: Options,
        taps: tuple[Tap, ...],
        stage: PipelineStage,
        ranks: Communicator,
    ) -> None:
        self._stage, self._ranks, self._tp = stage, ranks, sharding_group(model)
        layers = {tap: len(stage.results) - 1 if tap == FINAL else layer_of(tap) for tap in taps}
        carried = sorted(layers, key=layers.__getitem__)
        self._order = [carried.index(tap) for tap in taps]
        earlier = sum(layer < stage.layers.start for layer in layers.values())
        self._shape = 1 + earlier, model.get_input_embeddings().embedding_dim
        own = tuple(tap for tap in carried if layers[tap] in stage.layers)
        super().__init__(model, options, own)

    def meet_other_stages(self) -> None:
        """Every rank calls this once, when all have been made."""
        own = self.spec.leaving, self.spec.context, super().weight_bytes, self.step_tokens
        stages = self._ranks.all_gather_object(own)[:: self._ranks.stage.size]
        dtypes, contexts, sizes, step_tokens = zip(*stages, strict=True)
        self.step_tokens = min(step_tokens)  # the stages' devices may differ
        # A model may keep its residual stream wider than its weights, from some layer on.
        self._dtype = reduce(
            torch.promote_types, dtypes[: self._stage.group.rank], self.model.dtype
        )
        self.spec, self._bytes = replace(self.spec, context=min(contexts)), sum(sizes)

    @property
    def weight_bytes(self) -> int:
        return int(self._bytes)

    @property
    def round_tokens(self) -> int:
        """Enough pieces to keep all stages busy for most of the round."""
        return int(self.step_tokens) * 4 * self._stage.group.size

    @torch.inference_mode()
    def run(
        self,
        cache: BatchCache,
        rows: list[int],
        counts: list[int],
        tokens: Tensor,
        keep: list[int],
        states: Tensor | None = None,
        drafts: Sequence[int] = (),
    ) -> StepOutput:
        """A long prompt's pieces follow each other through the stages, which so work at once."""
        pieces = self._pieces(tokens, cache.append(rows, counts, drafts), keep)
        index, turns = self._stage.group.rank, len(pieces) + self._stage.group.size - 1
        logits, tapped, arrived = list[Tensor](), list[Tensor](), None
        for turn in range(turns):
            leaving = None
            if 0 <= turn - index < len(pieces):
                inputs, kept = pieces[turn - index]
                result, taps = self._run_piece(cache, inputs, arrived)
                if self._stage.is_last:
                    logits.append(result[:kept])
                    tapped += [torch.cat(taps, 1)[:, self._order]] if taps else []
                else:
                    leaving = torch.cat([result[:, None], *taps], 1)
            if turn + 1 < turns:
                is_due = index > 0 and 0 <= turn + 1 - index < len(pieces)
                due = len(pieces[turn + 1 - index][0][0]) if is_due else 0
                arrived = self._hand_on(leaving, due, f"turn {turn} of {len(tokens)} tokens")
        if not self._stage.is_last:
            return StepOutput(tokens.new_empty((len(keep), 0)), None)
        return StepOutput(joined(logits), joined(tapped) if tapped else None)

    def _run_piece(
        self, cache: BatchCache, inputs: list[Tensor], arrived: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        """Its logits or its hidden states, and the states of the taps so far."""
        result, own = self.launch(cache, inputs if arrived is None else [*inputs, arrived[:, 0]])
        earlier = [arrived[:, 1:]] if arrived is not None and self._shape[0] > 1 else []
        return result, earlier if own is None else [*earlier, own]

    def _hand_on(self, leaving: Tensor | None, due: int, turn: str) -> Tensor | None:
        """Send to the next stage, and take `due` tokens from the one before, through the hosts.

        The ranks of a stage have the same states, so each sends only its share of the tokens.
        """
        group, nothing = self._stage.group, torch.empty(0, device="cpu")
        outgoing, incoming = [nothing] * group.size, [nothing] * group.size
        if leaving is not None:
            if not leaving.is_cpu:  # a rank that has failed would leave this device waiting
                self._ranks.stage.barrier()
            share = collectives.split_tokens(leaving, 1, self._tp.name) if self._tp else leaving
            outgoing[group.rank + 1] = share.cpu()
        if due:
            shape = rows_per_rank(due, self._ranks.stage.size), *self._shape
            incoming[group.rank - 1] = torch.empty(shape, dtype=self._dtype, device="cpu")
        channel_of(group).exchange(f"the stages' {turn}", outgoing, incoming)
        if not due:
            return None
        share = incoming[group.rank - 1].to(self.device)
        return collectives.gather_tokens(share, [due], self._tp.name) if self._tp else share

    def _first_step(self) -> None:
        """Without the other stages, so that all compile at once."""
        cache, tokens = self.new_cache([3, 2], drafts=3), upload([0] * 5, self.device)
        ((inputs, _),) = self._pieces(tokens, cache.append([0, 1], [3, 2]), [1, 2, 4])
        arrived = tokens.new_zeros((5, *self._shape), dtype=self._dtype)
        self._run_piece(cache, inputs, None if self._stage.is_first else arrived)

    def _key(self) -> tuple[Any, ...]:
        return *super()._key(), self._stage.layers

    @contextmanager
    def _for_a_step(self, traced: bool) -> Iterator[None]:
        with super()._for_a_step(traced), replaced(stand_ins_for(self.model, self._stage)):
            yield

    def _forward(
        self,
        tokens: Tensor,
        places: Tensor,
        keep: Tensor,
        states: Tensor | None = None,
        *,
        memory: Memory,
    ) -> tuple[Tensor, Tensor | None]:
        step = CachedStep(self.spec.uses, self._rings, memory, places)
        step.arriving = None if states is None else states.view(1, tokens.shape[0], self._shape[1])
        out = call_packed(self.model, step, self.spec.calling, tokens, step.positions, keep, None)
        step.finish()
        if step.leaving is None:
            return self._results(out, keep)
        return step.leaving[0], self._taps.take()
