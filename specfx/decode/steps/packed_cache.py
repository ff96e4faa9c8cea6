"""The cache that a model is shown. The real one is behind the step."""

import inspect
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicLayer

from specfx.decode.steps.overrides import in_this_thread
from specfx.decode.steps.scores import Cached
from specfx.errors import SpecfxError

_KEYWORDS = ("cache", "past_key_values")  # transformers is renaming the one to the other


def cache_keyword(model: nn.Module) -> str | None:
    """The argument by which the model takes a cache, if it takes one."""
    signatures = (inspect.signature(module.forward).parameters for module in model.modules())
    return next((name for names in signatures for name in _KEYWORDS if name in names), None)


_OWN_STATE = (
    "it keeps more in its cache than keys and values, or reads them outside attention, in a way "
    "that specfx has no op for"
)


class _NoLayers:
    def __len__(self) -> int:
        return 0

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __getitem__(self, index: int) -> Any:
        raise SpecfxError(_OWN_STATE)


class _Stateless(Cache):
    """Passes keys and values through, and shows recurrent layers the start of a sequence."""

    by_hand = False  # whether the model attends by its own code

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        in_this_thread.step.cached = both = key_states, value_states
        return (Cached(key_states), Cached(value_states)) if self.by_hand else both

    def get_recurrent_state(self, *_: Any, **__: Any) -> None:
        return None

    def get_recurrent_states_to_keep(self, *_: Any, **__: Any) -> int:
        return 0

    def update_recurrent_state(self, recurrent_states: Any, *_: Any, **__: Any) -> Any:
        """specfx's ops give a layer no state to hand in."""
        if recurrent_states is not None:
            raise SpecfxError("it has a recurrence of its own, which specfx has no op for")

    def update_compressed_states(self, *given: Any, **grouping: Any) -> Any:
        return self.get_compression_tail() if grouping or given[4:] else Cached(given[0])

    def get_compression_tail(self, *_: Any, **__: Any) -> Any:
        raise SpecfxError(
            "its sparse indexer compresses groups of tokens, which specfx has no op for"
        )


class PackedCache(_Stateless):
    """Tells each token how many came before it.

    The probe refuses a model whose results depend on any other answer.
    """

    def __init__(self, positions: Tensor, by_hand: bool) -> None:
        self.layers: Any = _NoLayers()
        self._positions, self.by_hand = positions, by_hand

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        """One for each token, so that `arange(tokens) + length` gives their true positions."""
        if self.by_hand:  # such code cuts its bias by this number
            return 0
        positions = self._positions
        return positions - torch.arange(positions.shape[0], device=positions.device)

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0  # among the keys that `update` returns

    def get_mask_sizes(self, query_length: int, layer_idx: int = 0) -> tuple[int, int]:
        return query_length, 0


class FilledCache(_Stateless):
    """Answers as transformers' own would with `length` tokens of one sequence in `layers`."""

    def __init__(self, length: int, layers: Collection[int], by_hand: bool) -> None:
        super().__init__(layers=[DynamicLayer() for _ in range(max(layers, default=0) + 1)])
        self.by_hand = by_hand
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
