"""Route a transformers model's attention to specfx, through transformers' own extension points."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from specfx.decode.packed.layers import has_packed_weights
from specfx.decode.steps.overrides import overridden
from specfx.decode.steps.packed_cache import PackedCache
from specfx.errors import SpecfxError
from specfx.ir import ops
from specfx.parallel.layers import is_stacked_experts

_NAME = "specfx"

_locks: WeakKeyDictionary[nn.Module, threading.RLock] = WeakKeyDictionary()


@dataclass(frozen=True)
class MaskRule:
    """Stands in for a layer's mask: the rule that the model would have built it from."""

    allows: Callable[..., Tensor]
    window: int | None


class Attention(Protocol):
    """Takes [1, heads, tokens, features] three times, and returns [1, tokens, heads, features]."""

    def attend(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, settings: Any
    ) -> Tensor: ...


@dataclass(frozen=True)
class CachedAttention:
    """One step's attention over a cache. `places` gives each layer index its cache and window."""

    places: dict[int, tuple[int, int]]
    keys: list[Tensor]
    values: list[Tensor]
    starts: Tensor
    positions: Tensor

    def attend(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, settings: Any
    ) -> Tensor:
        index, window = self.places[layer.layer_idx]
        scale = settings.get("scaling")
        out: Tensor = ops.cached_attention(
            *(tensor[0].transpose(0, 1) for tensor in (query, key, value)),
            self.keys[index],
            self.values[index],
            self.starts,
            self.positions,
            query.shape[-1] ** -0.5 if scale is None else scale,
            window,
            settings.get("softcap") or 0.0,
        )
        return out[None]


def call_packed(
    model: nn.Module,
    attention: Attention,
    cache_keyword: str | None,
    tokens: Tensor,
    positions: Tensor,
    keep: Tensor,
    states: Tensor | None,
    **replaced: Any,
) -> Any:
    """Run the tokens of several sequences as one row. Only `attention` knows which is whose.

    `states` are for a head.
    """
    positions = positions.to(tokens.device, non_blocking=True)  # an NPU's are kept on the host
    arguments = {
        "input_ids": tokens[None],
        "position_ids": positions[None],
        # Without a mask, transformers would look for packed sequences itself.
        "attention_mask": tokens.new_ones((1, tokens.shape[0])),
        "use_cache": False,
        "return_dict": True,
        "specfx_attention": attention,
        "logits_to_keep": keep,
        "output_hidden_states": False,
        "output_attentions": False,
        "states": states,
        **({cache_keyword: PackedCache(positions)} if cache_keyword else {}),
        **replaced,
    }
    return model(**{name: value for name, value in arguments.items() if value is not None})


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    specfx_attention: Attention | None = None,
    **settings: Any,
) -> tuple[Tensor, None]:
    if specfx_attention is None:
        raise SpecfxError(
            f"{type(module).__name__} did not get specfx's cache: its model drops keyword "
            "arguments on the way"
        )
    return specfx_attention.attend(module, query, key, value, attention_mask, settings), None


def _mask(
    mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any
) -> MaskRule:
    return MaskRule(mask_function, local_size)


class AttentionPatch:
    """Puts a model in eval mode with specfx's attention, for one step at a time."""

    def __init__(self, model: PreTrainedModel) -> None:
        AttentionInterface.register(_NAME, _attend)
        AttentionMaskInterface.register(_NAME, _mask)
        self._modules = list(model.modules())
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
        with self._lock, overridden(self._config, attention, self._usable_experts(traced)):
            training = [module for module in self._modules if module.training]
            try:
                for module in training:
                    module.training = False
                yield
            finally:
                for module in training:
                    module.training = True
