"""Which layers a pipeline stage holds, and the proof that the model can be cut there."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from specfx.decode.steps.taps import stack_of
from specfx.errors import ArgumentError, summarise
from specfx.ir.comm.groups import Group
from specfx.parallel.sharding.isolation import run_twin, twins_of


@dataclass(frozen=True)
class PipelineStage:
    """This rank's part of the target. `group` has one rank of each stage."""

    group: Group
    layers: range
    results: tuple[int, ...]  # the length of each layer's tuple of results, or 0 for a tensor
    keeps_embedding: bool  # the first stage does, and the last if its drafter borrows it

    @property
    def is_first(self) -> bool:
        return self.layers.start == 0

    @property
    def is_last(self) -> bool:
        return self.layers.stop == len(self.results)

    def unused_weights(self, model: Any) -> set[Tensor]:
        """A weight that is tied to one in use is in use too."""
        absent = [layer for at, layer in enumerate(stack_of(model)[1]) if at not in self.layers]
        absent += [] if self.keeps_embedding else [model.get_input_embeddings()]
        absent += [] if self.is_last else [model.get_output_embeddings()]
        return set(model.parameters()) - _weights_outside(model, set(absent))


def _weights_outside(module: nn.Module, absent: set[nn.Module]) -> set[Tensor]:
    inner = (_weights_outside(child, absent) for child in module.children() if child not in absent)
    return set[Tensor](module.parameters(recurse=False)).union(*inner)


def layers_by_stage(count: int, stages: int) -> list[range]:
    """The last stage has the output head and the drafter, so any other gets a layer more first."""
    starts = [-(-count * stage // stages) for stage in range(stages + 1)]
    return [*map(range, starts, starts[1:])]


class _Uncuttable(Exception):
    pass


def plan_stage(model: Any, group: Group, lends_embedding: bool) -> PipelineStage:
    """`model` is whole, and need have no weights. Every rank comes to the same verdict."""
    try:
        count = len(stack_of(model)[1])
    except (ArgumentError, AttributeError):  # the latter, if its config does not count layers
        raise _refusal(model, "its decoder has no list of layers") from None
    if count < group.size:
        raise _refusal(model, f"it has {count} layers, and there are {group.size} stages")
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    if not (isinstance(ends[0], nn.Embedding) and isinstance(ends[1], nn.Linear)):
        raise _refusal(model, "it needs a plain embedding and a plain output head")
    by_stage = layers_by_stage(count, group.size)
    try:
        results, *_ = [_cut_before(model, layers.start) for layers in by_stage[1:]]
    except _Uncuttable as cause:
        raise _refusal(model, str(cause)) from None
    except Exception as error:  # the model's own code
        cause_text = f"specfx cannot show what passes between its layers ({summarise(error)})"
        raise _refusal(model, cause_text) from error
    keeps = group.rank == 0 or (lends_embedding and group.rank == group.size - 1)
    return PipelineStage(group, by_stage[group.rank], results, keeps)


def _refusal(model: Any, cause: str) -> ArgumentError:
    return ArgumentError(f"{type(model).__name__} cannot be cut into pipeline stages: {cause}")


def _cut_before(model: Any, first: int) -> tuple[int, ...]:
    """Run a twin in which all before layer `first` is NaN, and that layer's input is not.

    So the logits show whatever else crosses the cut. Returns the `results` of a stage.
    """
    twins, results, latest = twins_of(model), list[int](), list[Tensor]()
    layers = [twins[id(layer)] for layer in stack_of(model)[1]]

    def before(index: int, _: Any, args: Any, kwargs: Any) -> Any:
        hidden = hidden_states_in(args, kwargs)
        if index != len(results):
            raise _Uncuttable("its layers do not run once each, in their order")
        if index and hidden is not latest[-1]:
            raise _Uncuttable(
                f"it changes its hidden states between layers {index - 1} and {index}"
            )
        if hidden.shape != (1, 2, model.get_input_embeddings().embedding_dim):
            raise _Uncuttable("its layers do not pass on one hidden state for each token")
        clean = torch.ones_like(hidden) if index == first else hidden
        return ((clean, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": clean})

    def after(_: Any, __: Any, output: Any) -> None:
        hidden, *others = [output] if isinstance(output, Tensor) else output
        if any(isinstance(each, Tensor) and not each.is_floating_point() for each in others):
            raise _Uncuttable("a layer hands indices to the next one")
        results.append(0 if output is hidden else len(output))
        latest.append(hidden)

    for index, layer in enumerate(layers):
        layer.register_forward_pre_hook(partial(before, index), with_kwargs=True)
        layer.register_forward_hook(after)
    embedding = twins[id(model.get_input_embeddings())]
    embedding.register_forward_hook(lambda _, __, output: output * torch.nan)
    logits = run_twin(twins[id(model)]).logits
    if len(results) != len(layers):
        raise _Uncuttable("its layers do not run once each, in their order")
    if logits.isnan().any():
        raise _Uncuttable(
            f"its layers from {first} on read more of the earlier ones than their result"
        )
    return tuple(results)


def hidden_states_in(args: Any, kwargs: Any) -> Tensor:
    hidden: Tensor = args[0] if args else kwargs["hidden_states"]
    return hidden
