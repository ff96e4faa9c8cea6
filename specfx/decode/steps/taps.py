"""Take hidden states out of an unmodified model, with hooks that become part of its graph."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Final, Literal

import torch
from torch import Tensor, nn

from specfx.backend.dynamo.modules import forward_hooks
from specfx.decode.steps.overrides import is_overriding
from specfx.errors import ArgumentError

FINAL: Final = "final"  # the state after the final norm

# A number is the residual stream after that many layers, so 0 is the embedding.
Tap = int | Literal["final"]


def layer_of(tap: int) -> int:
    """The layer whose hook sees a tap. Tap 0 is the first layer's input, and tap 1 its output."""
    return max(tap - 1, 0)


class Taps:
    def __init__(self, model: Any, taps: tuple[Tap, ...]) -> None:
        self._model, self.taps, self._seen = model, taps, dict[Tap, Tensor]()
        by_layer: dict[Tap, list[Tap]] = {}
        for tap in dict.fromkeys(taps):
            by_layer.setdefault(tap if tap == FINAL else layer_of(tap), []).append(tap)
        self._hooks = {layer: partial(self._note, own) for layer, own in by_layer.items()}
        self._hooks_by_module()  # refuses a model that cannot be tapped

    def _hooks_by_module(self) -> dict[nn.Module, Any]:
        """As they are now, since a user may replace a layer."""
        if not self._hooks:
            return {}
        decoder, layers = stack_of(self._model)
        return {decoder if at == FINAL else layers[at]: hook for at, hook in self._hooks.items()}

    @contextmanager
    def attached(self) -> Iterator[None]:
        """For one step, so that the model is left as it was given."""
        self._seen.clear()
        with forward_hooks(self._hooks_by_module()):
            yield

    def take(self) -> Tensor | None:
        """[tokens, taps, features], of the call that has just ended."""
        if not self.taps:
            return None
        states = torch.stack([self._seen[tap][0] for tap in self.taps], dim=1)
        self._seen.clear()  # or each would be a result of the graph
        return states

    def _note(self, taps: list[Tap], _: nn.Module, inputs: Any, output: Any) -> None:
        if not is_overriding():  # another thread's own call of the model
            return
        result = output if isinstance(output, Tensor) else output[0]
        for tap in taps:
            self._seen[tap] = inputs[0] if tap == 0 else result


def stack_of(model: Any) -> tuple[nn.Module, nn.ModuleList]:
    decoder, count = model.get_decoder(), model.config.get_text_config().num_hidden_layers
    for child in decoder.children():
        if isinstance(child, nn.ModuleList) and len(child) == count:
            return decoder, child
    raise ArgumentError(
        f"{type(model).__name__} cannot be tapped: its decoder has no list of {count} layers"
    )
