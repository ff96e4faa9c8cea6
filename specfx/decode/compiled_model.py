"""A model's step over a cache, as one graph for every size."""

import warnings
import weakref
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from specfx import dynamo
from specfx.compiled import CompiledCall
from specfx.decode.attention import Borrowed
from specfx.decode.cache import KVCache, LayerShape, Memory, is_snug
from specfx.decode.probe import PROBE_TOKENS
from specfx.decode.replays import StepReplays
from specfx.decode.shortcuts import StepShortcuts
from specfx.ir.devices import GRAPH_NAMES
from specfx.lowering.cpu.build import start_loading
from specfx.options import Options
from specfx.origins import argument_names


class CompiledModel(ABC):
    """`trial` is a small eager call of the model. It runs once here, and `_tried` is its result."""

    layers: list[LayerShape]

    def __init__(self, model: Any, options: Options, trial: partial[Any]) -> None:
        self.model, self.device = model, model.device
        self._borrowed = Borrowed(model)
        # The loop gives every rank the same inputs, but for the cache.
        inputs = argument_names(self._forward)
        options = replace(options, replicated=(*options.replicated, *inputs))
        self._compiled = CompiledCall(self._forward, options, model, whole=True, trial=trial)
        self.reporter = self._compiled.reporter
        self._replays: StepReplays | StepShortcuts | None = None
        if options.replay and not options.eager:
            has_graphs = self.device.type in GRAPH_NAMES
            self._replays = (
                StepReplays(self.reporter) if has_graphs else StepShortcuts(self._compiled)
            )
        self._spare_memory: list[Memory] = []
        self._reads_hidden_slots = "npu" in (options.lowering, self.device.type)
        self._has_cpu_kernels = self.device.type == "cpu" and options.lowering in ("auto", "cpu")
        in_context = self._compiled.eager_scope(lambda: PROBE_TOKENS, trial)
        with torch.no_grad(), self._borrowed.for_a_step(traced=False), in_context:
            self._tried = trial()
        self.is_warm = options.eager
        self._probed, self._traced_hooks = self._weight_kinds(), list[Any]()

    @abstractmethod
    def _forward(self, *inputs: Any, **cache: Any) -> Any:
        """What is compiled. The tokens come first, and the cache as `keys` and `values`."""

    @abstractmethod
    def _first_step(self) -> None:
        """On sizes that are unlike each other and 1, so that none is tied to another."""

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
        if self._reads_hidden_slots:  # so a large dead cache would slow every later step
            self._spare_memory[:] = [m for m in self._spare_memory if is_snug(m, capacities)]
        cache = KVCache(self.layers, capacities, self.device, self._spare_memory)
        if self._reads_hidden_slots:
            cache.zero()
        if isinstance(
            self._replays, StepReplays
        ):  # they hold addresses, so the next should have them
            weakref.finalize(cache, self._spare_memory.append, (cache.keys, cache.values))
        return cache

    @torch.inference_mode()
    def warm_up(self) -> None:
        if not self.is_warm:
            if self._has_cpu_kernels:
                start_loading()
            with warnings.catch_warnings():
                # transformers' experts look up torch's version in a way that Dynamo warns of.
                warnings.filterwarnings("ignore", "Dynamo detected .*lru_cache.*'moe.py")
                self._first_step()
            self.is_warm, self._traced_hooks = True, dynamo.hooks_of(self.model)

    def _launch(self, cache: KVCache, inputs: list[Tensor]) -> Any:
        # Copies, because Dynamo would guard on whether each one is a view.
        inputs, step = [tensor.clone() for tensor in inputs], partial(self._step, cache)
        return self._replays.run(step, inputs, cache) if self._replays else step(*inputs)

    def _step(self, cache: KVCache, *inputs: Tensor) -> Any:
        for tensor in inputs:
            dynamo.mark_dynamic(tensor, [0])
        borrowed = self._borrowed.for_a_step(self._compiled.is_traced)
        with borrowed, dynamo.without_special_case_for_one():
            return self._call(cache, *inputs)

    def _call(self, cache: KVCache, *inputs: Tensor) -> Any:
        return self._compiled(*inputs, keys=cache.keys, values=cache.values)
