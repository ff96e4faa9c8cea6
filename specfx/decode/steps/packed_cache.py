"""The cache that a model is shown. The real one is behind the attention function."""

import inspect
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicLayer

from specfx.errors import SpecfxError

_KEYWORDS = ("cache", "past_key_values")  # transformers is renaming the one to the other


def cache_keyword(model: nn.Module) -> str | None:
    """The argument by which the model takes a cache, if it takes one."""
    signatures = (inspect.signature(module.forward).parameters for module in model.modules())
    return next((name for names in signatures for name in _KEYWORDS if name in names), None)


class _NoLayers:
    def __len__(self) -> int:
        return 0

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __getitem__(self, index: int) -> Any:
        raise SpecfxError(
            "it keeps more in its cache than keys and values, or reads them outside attention"
        )


class PackedCache(Cache):
    """Passes keys and values through, and tells each token how many came before it.

    The probe refuses a model whose results depend on any other answer.
    """

    def __init__(self, positions: Tensor) -> None:
        self.layers: Any = _NoLayers()
        self._positions = positions

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        """One for each token, so that `arange(tokens) + length` gives their true positions."""
        positions = self._positions
        return positions - torch.arange(positions.shape[0], device=positions.device)

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0  # among the keys that `update` returns

    def get_mask_sizes(self, query_length: int, layer_idx: int = 0) -> tuple[int, int]:
        return query_length, 0


class FilledCache(Cache):
    """Answers as transformers' own would with `length` tokens of one sequence in `layers`."""

    update = PackedCache.update

    def __init__(self, length: int, layers: Collection[int]) -> None:
        super().__init__(layers=[DynamicLayer() for _ in range(max(layers) + 1)])
        self._length, nothing = length, torch.empty(1, 1, length, 1, device="meta")
        for index in layers:
            layer: Any = self.layers[index]
            layer.keys, layer.values, layer.is_initialized = nothing, nothing, True

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._length

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return self._length

    def get_mask_sizes(self, query_length: int, layer_idx: int = 0) -> tuple[int, int]:
        return query_length, self._length
