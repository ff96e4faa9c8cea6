"""What runs, during a step, in the place of the modules that other pipeline stages hold."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from specfx.decode.pipeline.plan import PipelineStage, hidden_states_in
from specfx.decode.steps.step import Step
from specfx.decode.steps.taps import stack_of


def stand_ins_for(model: Any, stage: PipelineStage) -> dict[nn.Module, Callable[..., Any]]:
    """Each takes the step, and then the module's own arguments."""
    stand_ins: dict[nn.Module, Callable[..., Any]] = {
        layer: _layer(_arriving if at < stage.layers.start else _leaving, stage.results[at])
        for at, layer in enumerate(stack_of(model)[1])
        if at not in stage.layers
    }
    if not stage.is_first:
        embedding = model.get_input_embeddings()
        stand_ins[embedding] = _embedding(embedding.embedding_dim, embedding.weight.dtype)
    if not stage.is_last:
        stand_ins[model.get_output_embeddings()] = _head
    return stand_ins


def _arriving(step: Step, hidden: Tensor) -> Tensor:
    return hidden if step.arriving is None else step.arriving


def _leaving(step: Step, hidden: Tensor) -> Tensor:
    step.leaving = hidden
    return hidden


def _layer(pass_on: Callable[[Step, Tensor], Tensor], results: int) -> Callable[..., Any]:
    def layer(step: Step, *args: Any, **kwargs: Any) -> Any:
        hidden = pass_on(step, hidden_states_in(args, kwargs))
        return (hidden, *[None] * (results - 1)) if results else hidden

    return layer


def _embedding(features: int, dtype: torch.dtype) -> Callable[..., Any]:
    def embedding(step: Step, ids: Tensor) -> Tensor:
        """Only the probe reads it, which needs another state for each token."""
        return ((ids[..., None] + 1) * torch.arange(features, device=ids.device)).sin().to(dtype)

    return embedding


def _head(step: Step, hidden: Tensor) -> Tensor:
    return hidden[..., :1]
