"""Draft a whole block in one step with a DFlash head."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from specfx.decode.confidence import EarlyStop
from specfx.decode.drafters.base import Proposal
from specfx.decode.drafters.cached import DrafterConfig, TappedDrafter
from specfx.decode.drafters.networks import BlockHead
from specfx.decode.sequence import SeqState
from specfx.decode.steps.cache import BatchCache, Memory
from specfx.decode.steps.compiled_model import CompiledModel
from specfx.decode.steps.runner import ModelRunner
from specfx.ir.devices import upload
from specfx.ir.ops.recurrent import POSITION
from specfx.options import Options


class BlockRunner(CompiledModel):
    """Runs a head on the target's new states and on a block of mask tokens, as one step."""

    def __init__(self, head: BlockHead, options: Options) -> None:
        super().__init__(head, options, partial(_try, head))
        self.layers = head.layer_states()

    @torch.inference_mode()
    def run(
        self,
        cache: BatchCache,
        rows: list[int],
        counts: list[int],
        states: Tensor,
        newest: list[int],
    ) -> tuple[Tensor, ...]:
        """Append `counts[i]` of `states` to `rows[i]`, then a block that starts with `newest[i]`.

        Returns the head's results for every draft of every block, with the logits first.
        """
        return tuple(self.launch(cache, _inputs(self.model, cache, rows, counts, states, newest)))

    def _first_step(self) -> None:
        self.launch(*_sample(self.model))

    def _forward(
        self,
        tokens: Tensor,
        offsets: Tensor,
        keep: Tensor,
        starts: Tensor,
        positions: Tensor,
        states: Tensor,
        context_starts: Tensor,
        context_positions: Tensor,
        *,
        memory: Memory,
    ) -> Any:
        context = states, context_starts, context_positions
        return self.model(tokens, offsets, keep, starts, positions, *context, memory=memory)


def _inputs(
    head: BlockHead,
    cache: BatchCache,
    rows: list[int],
    counts: list[int],
    states: Tensor,
    newest: list[int],
) -> list[Tensor]:
    size = head.block_size
    cache.make_room(
        {row: cache.lengths[row] + n + size for row, n in zip(rows, counts, strict=True)}
    )
    places = cache.append(rows, counts), cache.append(rows, [size] * len(rows))
    context, block = ((each[:, -1], each[:, POSITION]) for each in places)
    tokens = [token for own in newest for token in (own, *[head.mask_token] * (size - 1))]
    offsets = [*range(size)] * len(rows)
    keep = [place for place, offset in enumerate(offsets) if offset >= head.first_draft]
    ids, kept = (upload(each, states.device) for each in (tokens, keep))
    # The offsets meet the positions, which some devices keep on the host.
    return [ids, upload(offsets, block[0].device), kept, *block, states, *context]


def _sample(head: BlockHead) -> tuple[BatchCache, list[Tensor]]:
    counts = [2, 2 * head.block_size + 1]
    lengths = [count + head.block_size for count in counts]
    cache = BatchCache(head.layer_states(), lengths, 0, head.device)
    states = cache.memory[0][0].new_zeros((sum(counts), *head.tapped_shape))
    return cache, _inputs(head, cache, [0, 1], counts, states, [0, 0])


@torch.inference_mode()
def _try(head: BlockHead) -> None:
    cache, inputs = _sample(head)
    head(*inputs, memory=cache.memory)


class BlockDrafter(TappedDrafter):
    """Drafts a block in one step. Blocks are always whole, so a shorter draft costs as much."""

    def __init__(self, modules: list[tuple[Any, ...]], config: DrafterConfig) -> None:
        super().__init__(modules, config)
        self._runner: BlockRunner = modules[0][0]
        self.block: int = self._runner.model.block_size - self._runner.model.first_draft

    @staticmethod
    def runners_for(
        head: BlockHead, target: ModelRunner, options: Options
    ) -> tuple[CompiledModel, ...]:
        return (BlockRunner(head, options),)

    def propose(
        self, sequences: list[SeqState], limits: list[int], early_stop: EarlyStop | None = None
    ) -> Proposal:
        places = [place for place, limit in enumerate(limits) if limit]
        (logits,) = self._run_block([sequences[place] for place in places])
        cells = [(place, position) for place in places for position in range(limits[place])]
        if len(cells) < len(logits):
            blocks = zip(places, logits.split(self.block), strict=True)
            logits = torch.cat([block[: limits[place]] for place, block in blocks])
        drafts = self._new_drafts(sequences, max(limits))
        drafts.choose(logits, cells)
        return drafts.proposal(limits)

    def _run_block(self, drafting: list[SeqState]) -> tuple[Tensor, ...]:
        rows, counts = [s.row for s in drafting], list(map(self._count_unread, drafting))
        self.caches[0].roll_back(rows, [self._read[row] for row in rows])
        newest = [sequence.tokens[-1] for sequence in drafting]
        return self._runner.run(self.caches[0], rows, counts, self._take(drafting), newest)
