"""Run an unmodified transformers model over a cache."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from specfx.decode.limits import MAX_DRAFT_TOKENS
from specfx.decode.steps.cache import BatchCache, Memory, rings_of
from specfx.decode.steps.compiled_model import CompiledModel
from specfx.decode.steps.latents import Expansions
from specfx.decode.steps.probe import ModelSpec, probe
from specfx.decode.steps.step import CachedStep, call_packed
from specfx.decode.steps.taps import Tap, Taps
from specfx.errors import SpecfxError
from specfx.ir.devices import GRAPH_NAMES, reads_pages, upload
from specfx.options import Options
from specfx.parallel.replication import sharding_group

# A long prompt goes through in pieces, which bounds the memory for activations.
MAX_STEP_TOKENS = 480
# Those of a sharded model are long enough to hide their collectives, or to fill a GPU.
MAX_LONG_STEP_TOKENS = 2048


@dataclass(frozen=True)
class StepOutput:
    logits: Tensor  # [kept tokens, vocabulary]
    states: Tensor | None  # [all tokens, taps, features]


class ModelRunner(CompiledModel):
    """Runs a model's steps, with sequences packed end to end so that a batch needs no padding.

    `fed` is the shape of the state that a head takes with each token.
    """

    def __init__(
        self,
        model: Any,
        options: Options,
        taps: tuple[Tap, ...] = (),
        fed: tuple[int, ...] | None = None,
    ) -> None:
        self._taps, self._fed = Taps(model, taps), fed
        has_long_steps = model.device.type in GRAPH_NAMES or sharding_group(model)
        self.step_tokens = MAX_LONG_STEP_TOKENS if has_long_steps else MAX_STEP_TOKENS
        # A step writes all its keys before it reads any, and drafts are undone after several steps.
        slack = max(self.step_tokens, MAX_DRAFT_TOKENS)
        has_rings = not reads_pages(model.device)
        super().__init__(model, options, partial(probe, model, fed, slack if has_rings else None))
        self.spec: ModelSpec = self._tried
        self.layers, self._rings = self.spec.layers, rings_of(self.spec.layers)
        self._expansions = Expansions(model, {use.expansion for use in self.spec.uses})
        self.reporter.unreported += self.spec.declined

    @property
    def round_tokens(self) -> int:
        """How many tokens of prompts a round should read, while other rows wait for their next."""
        return self.step_tokens

    def is_stale(self) -> bool:
        return super().is_stale() or self._expansions.have_changed()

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
        """Append `counts[i]` of `tokens` to `rows[i]`, of which the last `drafts[i]` may be undone.

        `keep` lists the tokens whose logits are wanted.
        """
        pieces = self._pieces(tokens, cache.append(rows, counts, drafts), keep, states)
        logits, tapped = [], []
        for inputs, kept in pieces:
            piece, own = self.launch(cache, inputs)
            logits.append(piece[:kept])
            tapped.append(own)
        return StepOutput(joined(logits), None if tapped[0] is None else joined(tapped))

    def _pieces(
        self, tokens: Tensor, places: Tensor, keep: list[int], states: Tensor | None = None
    ) -> list[tuple[list[Tensor], int]]:
        """The inputs of each step, and how many of its logits are wanted."""
        pieces = []
        for begin in range(0, len(tokens), self.step_tokens):
            end = begin + self.step_tokens
            kept = [i - begin for i in keep[bisect_left(keep, begin) : bisect_left(keep, end)]]
            inputs = [tokens[begin:end], places[begin:end], upload(kept or [0], self.device)]
            pieces.append((inputs if states is None else [*inputs, states[begin:end]], len(kept)))
        return pieces

    def states_of(self, tokens: list[int]) -> Tensor | None:
        """The tapped states of one text, read from its start."""
        return self.read_on(self.new_cache([len(tokens)]), {0: tokens})

    def read_on(self, cache: BatchCache, texts: Mapping[int, list[int]]) -> Tensor | None:
        """Bring each row to the end of its text, and return the new tokens' tapped states."""
        unread = [text[cache.lengths[row] :] for row, text in texts.items()]
        ids = upload([token for own in unread for token in own], self.device)
        return self.run(cache, [*texts], [*map(len, unread)], ids, [0]).states

    def _first_step(self) -> None:
        cache = self.new_cache([3, 2], drafts=3)
        tokens, dtype = upload([0] * 5, self.device), self.model.dtype
        states = None if self._fed is None else tokens.new_zeros((5, *self._fed), dtype=dtype)
        self.run(cache, [0, 1], [3, 2], tokens, [1, 2, 4], states)

    def _key(self) -> tuple[Any, ...]:
        return *super()._key(), self._taps.taps, self._fed

    def _call(self, cache: BatchCache, *inputs: Tensor) -> Any:
        if self._expansions.have_changed():
            raise SpecfxError(
                "a layer that expands latents into keys and values got a hook or a wrapper during "
                "an answer, whose cache holds only the latents; add it between answers"
            )
        with self._taps.attached():
            return super()._call(cache, *inputs)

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
        out = call_packed(self.model, step, self.spec.calling, tokens, step.positions, keep, states)
        step.finish()
        return self._results(out, keep)

    def _results(self, out: Any, keep: Tensor) -> tuple[Tensor, Tensor | None]:
        logits = out.logits[0] if self.spec.selects_logits else out.logits[0, keep]
        return logits, self._taps.take()


def joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
