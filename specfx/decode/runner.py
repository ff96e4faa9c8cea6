"""Run an unmodified transformers model over a cache, as one graph for every step."""

import warnings
import weakref
from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from specfx import dynamo
from specfx.compiled import CompiledCall
from specfx.decode.attention import Borrowed, CachedAttention, call_packed
from specfx.decode.cache import KVCache, Memory
from specfx.decode.probe import PROBE_TOKENS, probe
from specfx.decode.replays import StepReplays
from specfx.ir.devices import upload
from specfx.options import Options
from specfx.parallel.replication import sharding_group

# A long prompt goes through in pieces, which bounds the memory for activations.
MAX_STEP_TOKENS = 480
# Those of a sharded model are long enough to run sequence parallel by default, or to fill a GPU.
MAX_LONG_STEP_TOKENS = 2048


@dataclass(frozen=True)
class Step:
    logits: Tensor  # [kept tokens, vocabulary]
    states: Tensor | None  # [all tokens, taps, features]


class ModelRunner:
    """Sequences are packed end to end, so a batch needs no padding and no graph of its own."""

    def __init__(
        self, model: PreTrainedModel, options: Options, taps: tuple[int, ...] = ()
    ) -> None:
        self.model, self.device, self._taps = model, model.device, taps
        self._borrowed = Borrowed(model)
        is_on_gpu = self.device.type == "cuda"
        has_long_steps = is_on_gpu or sharding_group(model)
        self._step_tokens = MAX_LONG_STEP_TOKENS if has_long_steps else MAX_STEP_TOKENS
        # The loop gives every rank the same of these.
        options = replace(options, replicated=(*options.replicated, "tokens", "positions", "keep"))
        trial = partial(probe, model, with_states=bool(taps))
        self._compiled = CompiledCall(self._forward, options, model, whole=True, trial=trial)
        is_replayed = is_on_gpu and options.replay and not options.eager
        self._replays = StepReplays(self._compiled) if is_replayed else None
        self._spare_memory: list[Memory] = []
        in_context = self._compiled.eager_scope(lambda: PROBE_TOKENS, trial)
        with torch.no_grad(), self._borrowed.for_a_step(traced=False), in_context:
            self.anatomy = trial()
        self.is_warm = options.eager
        self._probed, self._traced_hooks = self._weight_kinds(), list[Any]()

    def is_stale(self) -> bool:
        """Whether the model has changed in more than its weights' values."""
        hooks_changed = self._traced_hooks and self._traced_hooks != dynamo.hooks_of(self.model)
        return bool(hooks_changed) or self._probed != self._weight_kinds()

    def _weight_kinds(self) -> list[Any]:
        return [(weight.shape, weight.dtype, weight.device) for weight in self.model.parameters()]

    @property
    def weight_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.model.parameters())

    def new_cache(self, capacities: list[int]) -> KVCache:
        cache = KVCache(self.anatomy.layers, capacities, self.device, self._spare_memory)
        if self._replays:  # recordings hold addresses, so the next cache should lie at the same
            weakref.finalize(cache, self._spare_memory.append, (cache.keys, cache.values))
        return cache

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Compile, on sizes that are unlike each other and 1, so that none is tied to another."""
        if not self.is_warm:
            cache = self.new_cache([3, 2])
            with warnings.catch_warnings():
                # transformers' experts look up torch's version in a way that Dynamo warns of.
                warnings.filterwarnings("ignore", "Dynamo detected .*lru_cache.*'moe.py")
                self.run(cache, [0, 1], [3, 2], cache.lengths.new_zeros(5), keep=[1, 2, 4])
            self.is_warm, self._traced_hooks = True, dynamo.hooks_of(self.model)

    @torch.inference_mode()
    def run(
        self, cache: KVCache, rows: list[int], counts: list[int], tokens: Tensor, keep: list[int]
    ) -> Step:
        """Append `counts[i]` of `tokens` to `rows[i]`. `keep` lists whose logits are wanted."""
        starts, positions = cache.append(rows, counts)
        logits, states = [], []
        for begin in range(0, len(tokens), self._step_tokens):
            end = begin + self._step_tokens
            kept = [i - begin for i in keep[bisect_left(keep, begin) : bisect_left(keep, end)]]
            # Copies, because Dynamo would guard on whether each one is a view.
            inputs = [tensor[begin:end].clone() for tensor in (tokens, starts, positions)]
            inputs.append(upload(kept or [0], self.device))
            step = partial(self._step, cache)
            piece, tapped = (
                self._replays.run(step, inputs, cache) if self._replays else step(*inputs)
            )
            logits.append(piece[: len(kept)])
            states.append(tapped)
        return Step(_joined(logits), _joined(states) if self._taps else None)

    def _step(self, cache: KVCache, *inputs: Tensor) -> Any:
        for tensor in inputs:
            dynamo.mark_dynamic(tensor, [0])
        borrowed = self._borrowed.for_a_step(self._compiled.is_traced)
        with borrowed, dynamo.without_special_case_for_one():
            return self._compiled(*inputs, cache.keys, cache.values)

    def _forward(
        self,
        tokens: Tensor,
        starts: Tensor,
        positions: Tensor,
        keep: Tensor,
        keys: list[Tensor],
        values: list[Tensor],
    ) -> tuple[Tensor, Tensor | None]:
        attention = CachedAttention(self.anatomy.places, keys, values, starts, positions)
        out = call_packed(self.model, attention, tokens, positions, keep, bool(self._taps))
        logits = out.logits[0] if self.anatomy.selects_logits else out.logits[0, keep]
        if not self._taps:
            return logits, None
        return logits, torch.stack([out.hidden_states[tap][0] for tap in self._taps], dim=1)


def _joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
