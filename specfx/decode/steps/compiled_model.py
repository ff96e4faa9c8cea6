"""A model's step over a cache, as one graph for every size."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from specfx.backend.dynamo.frames import KeepsRecompiling
from specfx.backend.dynamo.sizes import mark_dynamic, without_special_case_for_one
from specfx.backend.origins import argument_names
from specfx.backend.stored import StoredCall
from specfx.decode.packed.layers import (
    declined_in_loading,
    has_packed_weights,
    keep_logits_in_float32,
)
from specfx.decode.packed.rows import hold_by_rows
from specfx.decode.steps.attention import AttentionPatch
from specfx.decode.steps.cache import BatchCache
from specfx.decode.steps.changes import Watch, code_of
from specfx.decode.steps.probe import PROBE_TOKENS
from specfx.decode.steps.replays import StepReplays
from specfx.decode.steps.shortcuts import StepShortcuts
from specfx.decode.steps.states import LayerState
from specfx.ir.devices import GRAPH_NAMES
from specfx.lowering import lowering_for
from specfx.lowering.pins import Pinboard
from specfx.options import Options
from specfx.parallel.replication import sharding_group

_HOLDINGS = {"with float32 logits": keep_logits_in_float32, "by rows": hold_by_rows}


class CompiledModel(ABC):
    """Compiles and launches a model's steps. `_tried` is the result of `trial`, an eager call."""

    layers: list[LayerState]

    def __init__(self, model: Any, options: Options, trial: partial[Any]) -> None:
        self.model, self.device = model, model.device
        self._lowering = lowering_for(options.lowering, self.device)
        if has_packed_weights(model) and not options.eager:
            _HOLDINGS.get(self._lowering.holding, lambda _: None)(model)
        self._patch = AttentionPatch(model)
        # The loop gives every rank the same inputs, but for the cache.
        inputs = argument_names(self._forward)
        options = replace(options, replicated=(*options.replicated, *inputs))
        self._compiled = StoredCall(self._forward, options, model)
        self.reporter = self._compiled.reporter
        self.reporter.unreported += declined_in_loading(model)
        self._replays: StepReplays | StepShortcuts | None = None
        if options.replay and not options.eager and self.device.type in GRAPH_NAMES:
            self._replays = StepReplays(self.reporter, sharding_group(model))
        elif options.replay and not options.eager:
            self._replays = StepShortcuts(self.reporter)
        self._watch: Watch | None = None
        self.pinboard = Pinboard()  # which models that take turns must share
        self._rounds = options.rounds_weights
        in_context = self._compiled.eager_scope(lambda: PROBE_TOKENS)
        with torch.no_grad(), self._for_a_step(traced=False), in_context:
            self._tried = trial()
        self.is_warm = options.eager
        # A head is loaded anew when it is stale, which would undo the very change.
        self._tries_new_code = not options.eager and isinstance(model, PreTrainedModel)
        self._probed = self._fingerprint()

    @abstractmethod
    def _forward(self, *inputs: Any, **cache: Any) -> Any:
        """What is compiled. The tokens come first, and the cache as `memory`."""

    @abstractmethod
    def _first_step(self) -> None:
        """On sizes that are unlike each other and 1, so that none is tied to another."""

    def is_stale(self) -> bool:
        """Whether the model has changed so that its trial no longer speaks for it."""
        return self._probed != self._fingerprint()

    def _fingerprint(self) -> list[Any]:
        kinds = [(weight.shape, weight.dtype, weight.device) for weight in self.model.parameters()]
        return [kinds, self.model.config.to_dict(), self._tries_new_code and code_of(self.model)]

    @property
    def watch(self) -> Watch:
        if self._watch is None:
            self._watch = Watch(self.model, self._compiled, isinstance(self._replays, StepReplays))
        return self._watch

    def forget_steps(self, has_changed: bool) -> None:
        if has_changed:
            self._watch, self._patch = None, AttentionPatch(self.model)
        if self._replays:
            self._replays.forget()
        self._compiled.check_again()

    @property
    def weight_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.model.parameters())

    def new_cache(self, lengths: list[int], drafts: int = 0) -> BatchCache:
        self.check_again()
        return BatchCache(self.layers, lengths, drafts, self.device)

    def check_again(self) -> None:
        """The user has had the model, so the next step of each size goes through the guards."""
        self._watch = None
        if not self._compiled.is_traced:  # so nothing has watched for new modules
            self._patch = AttentionPatch(self.model)
        self._compiled.check_again()
        if isinstance(self._replays, StepReplays) and not self.watch.ran_users_code():
            self._replays.check_again()  # the user's code might differ for any one size
        elif self._replays:
            self._replays.forget()

    @torch.inference_mode()
    def warm_up(self, on_any_rank: Callable[[bool], bool] = bool) -> None:
        """Compile the step, or load it from the disk cache if every rank finds it there."""
        if not self.is_warm:
            if self.device.type != "meta":
                is_packed = self._rounds or has_packed_weights(self.model)
                self._lowering.start_loading(self.model.dtype, is_packed)
                self._compiled.use_cache(self._label(), self._key(), on_any_rank)
            with suppress(KeepsRecompiling):  # then there is nothing to warm up
                self._first_step()
            self.is_warm = True

    def epoch(self, cache: BatchCache) -> object | None:
        """As `StepReplays.epoch`. None too where steps are not recorded."""
        return self._replays.epoch(cache) if isinstance(self._replays, StepReplays) else None

    def _label(self) -> str:
        millions = sum(weight.numel() for weight in self.model.parameters()) / 1e6
        dtype = str(self.model.dtype).removeprefix("torch.")
        return f"{type(self.model).__name__}-{millions:.0f}M-{dtype}"

    def _key(self) -> tuple[Any, ...]:
        """Without the checkpoint's name, since a graph serves any weights of these shapes."""
        config = self.model.config.to_dict() | {"_name_or_path": None}
        weights = [(weight.shape, weight.dtype) for weight in self.model.parameters()]
        return type(self).__name__, config, weights, version("transformers")

    def _for_a_step(self, traced: bool) -> AbstractContextManager[None]:
        return self._patch.for_a_step(traced)

    def launch(self, cache: BatchCache, inputs: list[Tensor]) -> Any:
        """One step, for which the cache has been lengthened."""
        # Copies, because Dynamo would guard on whether each one is a view.
        inputs, step = [tensor.clone() for tensor in inputs], partial(self._step, cache)
        if isinstance(self._replays, StepShortcuts):
            return self._replays.run(step, inputs, cache, self.pinboard)
        results = self._replays.run(step, inputs, cache) if self._replays else step(*inputs)
        self.pinboard.renew()
        return results

    def _step(self, cache: BatchCache, *inputs: Tensor) -> Any:
        for tensor in inputs:
            mark_dynamic(tensor, [0])
        patch = self._for_a_step(self._compiled.is_traced)
        try:
            with patch, without_special_case_for_one():
                return self._call(cache, *inputs)
        except KeepsRecompiling:
            if not (self.is_warm or sharding_group(self.model)):  # whose other ranks may go on
                raise
        return self._step(cache, *inputs)  # eagerly

    def _call(self, cache: BatchCache, *inputs: Tensor) -> Any:
        return self._compiled(*inputs, memory=cache.memory)
