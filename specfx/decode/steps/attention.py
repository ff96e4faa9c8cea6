"""Route a transformers model's attention to specfx, through transformers' own extension points."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from specfx.decode.packed.layers import has_packed_weights
from specfx.decode.steps.mixers import mixers_in, stand_ins_for
from specfx.decode.steps.overrides import in_this_thread, overridden, replaced
from specfx.parallel.sharding.layers import is_stacked_experts

_NAME = "specfx"

_locks: WeakKeyDictionary[nn.Module, threading.RLock] = WeakKeyDictionary()


@dataclass(frozen=True)
class MaskRule:
    """Stands in for a layer's mask: the rule that the model would have built it from."""

    allows: Callable[..., Tensor]
    window: int | None

    def to(self, dtype: torch.dtype) -> "MaskRule":
        return self


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **rest: Any
) -> tuple[Tensor, None]:
    return in_this_thread.step.attend(module, query, key, value, attention_mask, rest), None


def _mask(
    mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any
) -> MaskRule:
    return MaskRule(mask_function, local_size)


class AttentionPatch:
    """Puts a model in eval mode with specfx's attention and recurrences, for one step at a time."""

    def __init__(self, model: PreTrainedModel) -> None:
        AttentionInterface.register(_NAME, _attend)
        AttentionMaskInterface.register(_NAME, _mask)
        self._modules = list(model.modules())
        self._mixers = stand_ins_for(mixers_in(self._modules))
        self._config = model.get_decoder().config if model.config.sub_configs else model.config
        self._lock = _locks.setdefault(model, threading.RLock())
        self._has_experts = any(map(is_stacked_experts, self._modules))
        self._is_packed = has_packed_weights(model)
        self._dtype, self._is_meta = model.dtype, model.device.type == "meta"

    def _usable_experts(self, traced: bool) -> str | None:
        """transformers' loop over experts does not trace, and only that loop runs in float64."""
        own = self._config._experts_implementation if self._has_experts else None
        if traced and own == "eager":
            return "grouped_mm"
        if traced or own not in ("auto", "grouped_mm"):
            return None
        if self._is_meta:  # where a grouped matmul takes only bfloat16, and the loop has no ids
            return "batched_mm"
        # The loop also widens only the packed experts that are chosen.
        return "eager" if self._dtype == torch.float64 or self._is_packed else None

    @contextmanager
    def for_a_step(self, traced: bool, attention: str | None = _NAME) -> Iterator[None]:
        """Another `attention` is one of transformers', and None is the model's own."""
        experts = self._usable_experts(traced)
        with self._lock, overridden(self._config, attention, experts), replaced(self._mixers):
            training = [module for module in self._modules if module.training]
            try:
                for module in training:
                    module.training = False
                yield
            finally:
                for module in training:
                    module.training = True
