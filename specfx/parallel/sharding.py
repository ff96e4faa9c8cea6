"""`specfx.shard`: keep this rank's slice of each weight, and sum where the slices meet."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from specfx.ir.errors import ArgumentError, SpecfxWarning
from specfx.ir.groups import Group
from specfx.parallel.edits import Cut
from specfx.parallel.layers import become
from specfx.parallel.meshes import group_of_mesh
from specfx.parallel.plans import plan_for
from specfx.parallel.replication import Slices, sharding_group

_MOST_LEFT_WHOLE = 0.05  # of the weights, before it is worth a warning


def shard(model: Any, mesh: Any) -> Any:
    """Make a transformers model tensor and expert parallel over `mesh`, in place, and return it.

    `mesh` is a one-dimensional DeviceMesh or a ProcessGroup. Every rank must start from the same
    weights, and call the model with the same inputs.
    """
    if not isinstance(model, nn.Module) or not hasattr(model, "get_input_embeddings"):
        raise ArgumentError(f"shard takes a transformers model, not {type(model).__name__}")
    shard_over(model, group_of_mesh(mesh, next(model.parameters()).device.type))
    return model


def cut_from(whole: Tensor, cut: Cut, dtype: torch.dtype | None = None) -> Tensor:
    """A copy, which keeps nothing else of `whole` alive."""
    shape = (*whole.shape[: cut.dim], cut.length, *whole.shape[cut.dim + 1 :])
    kept = whole.new_empty(shape, dtype=dtype)
    for part, span in zip(kept.split(list(map(len, cut.ranges)), cut.dim), cut.ranges, strict=True):
        part.copy_(whole.narrow(cut.dim, span.start, len(span)))
    return kept


def shard_over(
    model: Any,
    group: Group,
    fetch: Callable[[nn.Parameter, Cut], Tensor] = cut_from,
    warns: bool = True,
) -> None:
    """`fetch` gives the part of a parameter that this rank keeps."""
    if current := sharding_group(model):
        if current == group:
            return
        raise ArgumentError(f"this {type(model).__name__} is already sharded, over other ranks")
    if group.size == 1:
        return
    edits = plan_for(model, group.rank, group.size)
    if warns:
        _warn_of_whole_weights(model, {id(p) for e in edits for p in e.module.parameters(False)})

    for module in model.modules():
        Slices(group, {}).mark(module)
    done = set[int]()
    for edit in edits:
        for name, cut in edit.cuts.items():
            parameter = getattr(edit.module, name)
            if id(parameter) not in done:  # tied weights are cut once, and stay tied
                with torch.no_grad():
                    parameter.data = fetch(parameter, cut)
                done.add(id(parameter))
        for name, span in edit.indices.items():
            indices = torch.tensor(span, device=next(edit.module.parameters()).device)
            edit.module.register_buffer(name, indices, persistent=False)
        if dims := {name: cut.dim for name, cut in edit.cuts.items()} | dict.fromkeys(
            edit.indices, 0
        ):
            Slices(group, dims).mark(edit.module)
        vars(edit.module).update(edit.attributes)
        if edit.role:
            become(edit.module, edit.role, group_name=group.name)


def _warn_of_whole_weights(model: nn.Module, planned: set[int]) -> None:
    weights = dict(model.named_parameters())
    whole = {n: p.numel() for n, p in weights.items() if id(p) not in planned and p.ndim > 1}
    for name, module in model.named_modules():  # a table of positions is whole in every plan
        if isinstance(module, nn.Embedding):
            whole.pop(f"{name}.weight", None)
    share = sum(whole.values()) / sum(weight.numel() for weight in weights.values())
    if share > _MOST_LEFT_WHOLE:
        warnings.warn(
            f"specfx has no rule to slice {max(whole, key=whole.__getitem__)} and its like, so "
            f"every rank holds and computes {share:.0%} of {type(model).__name__}",
            SpecfxWarning,
            stacklevel=4,
        )
