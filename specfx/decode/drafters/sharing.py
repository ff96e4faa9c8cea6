"""Draft with a head that has no cache: it attends to the keys and values of its target.

Every step of a round stands at the position of the sequence's last token, and sees what the target
has read. So there is no prompt to read, and nothing to roll back.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from specfx.decode.confidence import EarlyStop
from specfx.decode.drafters.base import Proposal
from specfx.decode.drafters.cached import DrafterConfig, TappedDrafter
from specfx.decode.drafters.networks import Head
from specfx.decode.sequence import SeqState
from specfx.decode.steps.cache import BatchCache, Memory, rings_of
from specfx.decode.steps.compiled_model import CompiledModel
from specfx.decode.steps.runner import ModelRunner
from specfx.decode.steps.states import Slots
from specfx.decode.steps.step import CachedStep, Calling, Use, call_packed
from specfx.errors import ArgumentError
from specfx.ir.devices import upload
from specfx.options import Options


class SharingRunner(CompiledModel):
    """Runs a head over its target's cache, on one token of each row."""

    def __init__(self, head: Head, target: ModelRunner, options: Options) -> None:
        self.layers, self._shared = [], target.layers
        self._uses = [_use_for(layer.self_attn, target) for layer in head.model.layers]
        self._by_kind = dict(zip(head.config.layer_types, self._uses, strict=True))
        self._rings = rings_of(target.layers)
        super().__init__(head, options, partial(self._try, head))

    @torch.inference_mode()
    def run(self, cache: BatchCache, rows: list[int], tokens: Tensor, states: Tensor) -> Any:
        """Each row's logits, and its state for the next step."""
        return self.launch(cache, [tokens, cache.places_of_last(rows), states])

    def _sample(self, head: Head) -> tuple[BatchCache, list[Tensor]]:
        rows = [0, 1]
        cache = BatchCache(self._shared, [1, 1], 0, head.device)
        cache.append(rows, [1, 1])
        tokens = upload([0, 0], head.device)
        states = tokens.new_zeros((2, *head.tapped_shape), dtype=head.dtype)
        return cache, [tokens, cache.places_of_last(rows), states]

    @torch.inference_mode()
    def _try(self, head: Head) -> None:
        cache, inputs = self._sample(head)
        self._forward(*inputs, memory=cache.memory)

    def _first_step(self) -> None:
        self.launch(*self._sample(self.model))

    def _key(self) -> tuple[Any, ...]:
        return *super()._key(), self._uses, self._rings

    def _forward(
        self, tokens: Tensor, places: Tensor, states: Tensor, *, memory: Memory
    ) -> tuple[Tensor, Tensor]:
        step = CachedStep(self._uses, self._rings, memory, places)
        # Attention first writes its token's key and value, so it is given those that are there.
        shared = {kind: step.stored(use) for kind, use in self._by_kind.items()}
        given: Any = {"shared_kv_states": shared, "attention_mask": dict.fromkeys(shared)}
        inputs = tokens, step.positions + 1, None, states
        out = call_packed(self.model, step, Calling(None, False), *inputs, **given)
        step.finish()
        return out.logits[0], out.states


def _use_for(attention: Any, target: ModelRunner) -> Use:
    """Of the target's last layer with the same window. As in transformers, it sees one key more."""
    window, width = attention.sliding_window or 0, attention.head_dim
    heads = attention.q_proj.out_features // width // attention.num_key_value_groups
    for use in reversed(target.spec.uses):
        state = target.layers[use.layer]
        if isinstance(state, Slots) and use.window == window and not use.is_chunked:
            if (state.heads, state.features) != (heads, (width, width)):
                raise ArgumentError(
                    f"the assistant reads {heads} key heads of {width} features, and the target "
                    f"keeps {state.heads} of {state.features[0]} on this rank; it must be made for "
                    "this target, and be sharded as the target is"
                )
            return use._replace(window=window and window + 1)
    kind = f"a window of {window}" if window else "full attention"
    raise ArgumentError(f"the assistant reads a layer with {kind}, and the target has none")


class SharingDrafter(TappedDrafter):
    stops_early = reads_targets_cache = True

    def __init__(self, modules: list[tuple[Any, ...]], config: DrafterConfig) -> None:
        super().__init__(modules, config)
        self._runner: SharingRunner = modules[0][0]
        self._target_cache: Callable[[], Any] = lambda: None

    @staticmethod
    def runners_for(head: Head, target: ModelRunner, options: Options) -> tuple[SharingRunner]:
        return (SharingRunner(head, target, options),)

    def start(self, target_cache: BatchCache, most_drafts: int) -> None:
        super().start(target_cache, most_drafts)
        self._target_cache = weakref.ref(target_cache)  # its memory goes with its batch

    def reach(self, sequence: SeqState, source: int, length: int) -> int:
        return length

    def observe(self, sequences: list[SeqState], states: list[Tensor] | None) -> None:
        for sequence, rows in zip(sequences, states or (), strict=True):
            self._unread[sequence.row] = [rows[-1:].clone()]

    def backlog(self, sequences: list[SeqState]) -> int:
        return 0

    def propose(
        self, sequences: list[SeqState], limits: list[int], early_stop: EarlyStop | None = None
    ) -> Proposal:
        drafts = self._new_drafts(sequences, max(limits))
        places = [*range(len(sequences))]
        states = torch.cat([self._unread[sequence.row][0] for sequence in sequences])
        for position in range(max(limits)):
            going_on = [at for at, place in enumerate(places) if limits[place] > position]
            if len(going_on) < len(places):
                places = [places[at] for at in going_on]
                states = states[upload(going_on, self._device)]
            # A column that is not yet chosen holds each sequence's last token.
            tokens = drafts.column(places, max(0, position - 1))
            rows = [sequences[place].row for place in places]
            logits, states = self._runner.run(self._target_cache(), rows, tokens, states)
            drafts.choose(logits, [(place, position) for place in places])
            if drafts.are_enough(early_stop, places, position):
                break
        return drafts.proposal(limits)
