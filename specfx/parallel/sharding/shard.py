"""`specfx.shard`: keep this rank's slice of each weight, and sum where the slices meet."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from specfx.errors import ArgumentError, SpecfxWarning
from specfx.ir.comm.channel import channel_of
from specfx.ir.comm.groups import Group
from specfx.parallel.meshes import device_of, group_name
from specfx.parallel.replication import Slices, sharding_group
from specfx.parallel.sameness import WeightSource, require_same_model
from specfx.parallel.sharding.calls import join_calls_of
from specfx.parallel.sharding.edits import Cut, Edit, cut_from
from specfx.parallel.sharding.layers import become
from specfx.parallel.sharding.plans import plan_for, require_heads
from specfx.parallel.sharding.saving import keep_weights_whole

_MOST_LEFT_WHOLE = 0.05  # of the weights, before it is worth a warning


def shard(model: Any, mesh: Any) -> Any:
    """Make a transformers model tensor and expert parallel over `mesh`, in place, and return it.

    `mesh` is a one-dimensional DeviceMesh or a ProcessGroup. Every rank calls this with the same
    weights, and later calls the model with the same inputs. Otherwise all raise `RankError`.
    """
    with _on_all(group := Group(group_name(mesh))):
        if not isinstance(model, nn.Module) or not hasattr(model, "get_input_embeddings"):
            raise ArgumentError(f"shard takes a transformers model, not {type(model).__name__}")
        wanted, actual = device_of(mesh), next(model.parameters()).device.type
        if wanted and actual not in (wanted, "meta"):
            raise ArgumentError(f"the mesh is of {wanted}, but the model is on {actual}")
        if group.size > 1 and not sharding_group(model):
            require_heads(model, group.size)
        shard_over(model, group)
    return model


def _on_all(group: Group) -> AbstractContextManager[None]:
    return nullcontext() if group.is_fake or group.size == 1 else channel_of(group).call()


def shard_over(
    model: Any,
    group: Group,
    fetch: Callable[[nn.Parameter, Cut], Tensor] = cut_from,
    warns: bool = True,
    source: WeightSource | None = None,
) -> None:
    """`fetch` gives the part of a parameter that this rank keeps."""
    if current := sharding_group(model):
        if current == group:
            return
        raise ArgumentError(f"this {type(model).__name__} is already sharded, over other ranks")
    if group.size == 1:
        return
    with _on_all(group):
        edits = plan_for(model, group.rank, group.size)
        name = "" if group.is_fake else require_same_model(model, group, source or WeightSource())
    if warns:
        _warn_of_whole_weights(model, {id(p) for e in edits for p in e.module.parameters(False)})
    _apply(model, edits, Slices(group, name), fetch)


def _apply(
    model: nn.Module, edits: list[Edit], whole: Slices, fetch: Callable[[nn.Parameter, Cut], Tensor]
) -> None:
    for module in model.modules():
        whole.mark(module)
    shapes: dict[Tensor, tuple[int, ...]] = {}
    for edit in edits:
        module, own = edit.module, {name: getattr(edit.module, name) for name in edit.cuts}
        for name, parameter in own.items():
            if parameter not in shapes:  # tied weights are cut once, and stay tied
                shapes[parameter] = tuple(parameter.shape)
                with torch.no_grad():
                    parameter.data = fetch(parameter, edit.cuts[name])
        for name, span in edit.indices.items():
            indices = torch.tensor(span, device=next(module.parameters()).device)
            module.register_buffer(name, indices, persistent=False)
        dims = {name: cut.dim for name, cut in edit.cuts.items()} | dict.fromkeys(edit.indices, 0)
        if dims:
            before = {name: shapes[parameter] for name, parameter in own.items()}
            Slices(whole.group, whole.model, dims, edit.cuts, before).mark(module)
        vars(module).update(edit.attributes)
        if edit.role:
            become(module, edit.role, group_name=whole.group.name)
    for module in model.modules():
        keep_weights_whole(module)
        if hasattr(module, "save_pretrained") and not whole.group.is_fake:
            join_calls_of(module)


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
