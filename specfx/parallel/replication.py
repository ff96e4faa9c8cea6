"""What is known about a graph's inputs: from placements, a sharding plan, or a declaration."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

import torch.distributed as dist
from torch import nn

from specfx.errors import SpecfxError
from specfx.ir.comm.groups import Group
from specfx.ir.layouts import PARTIAL, REPLICATED, UNKNOWN, Kind, Layout, undeclared
from specfx.ir.origin import Origin
from specfx.parallel.sharding.edits import Cut
from specfx.parallel.sharding.overrides import NOT_PICKLED

# Tensor parallelism means that every rank gets the same of these.
MODEL_INPUTS = {"input_ids", "inputs_embeds", "position_ids", "token_type_ids", "attention_mask"}


@dataclass(frozen=True)
class Slices:
    """How `specfx.shard` cut one module. What `dims` does not name is whole on each rank."""

    group: Group
    model: str  # the same on all ranks, and another for other weights
    dims: dict[str, int] = field(default_factory=dict)
    cuts: dict[str, Cut] = field(default_factory=dict)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # before the cuts
    loaded: dict[str, str] = field(default_factory=dict)  # digests of whole weights loaded since

    def __deepcopy__(self, _: Any) -> "Slices":
        return replace(self, loaded=dict(self.loaded))

    def __reduce__(self) -> Any:
        if self.dims:
            raise SpecfxError(NOT_PICKLED)
        return Slices, (self.group, self.model)

    @staticmethod
    def of(module: nn.Module) -> "Slices | None":
        return vars(module).get("_specfx_slices")

    def mark(self, module: nn.Module) -> None:
        vars(module)["_specfx_slices"] = self


def sharding_group(model: Any) -> Group | None:
    """The group that a model, or a part of it, is sharded over."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if slices := Slices.of(module):
            return slices.group
        if _tp_size(module) > 1 and (mesh := getattr(module, "_device_mesh", None)) is not None:
            return Group((mesh["tp"] if mesh.ndim > 1 else mesh).get_group().group_name)
        for parameter in module.parameters(recurse=False):
            if (mesh := getattr(parameter, "device_mesh", None)) is not None and mesh.ndim == 1:
                return Group(mesh.get_group().group_name)
    return None


def group_among(origins: Sequence[Origin]) -> Group | None:
    """The group that a graph's weights are sharded over."""
    models = dict.fromkeys(origin.modules[0] for origin in origins if origin.modules)
    return next(filter(None, map(sharding_group, models)), None)


def input_layouts(origins: Sequence[Origin], group: Group, declared: Sequence[str]) -> list[Layout]:
    planned = [origin.layout or _by_plan(origin, group) for origin in origins]
    is_sharded_model = any(planned)

    def layout_of(origin: Origin, by_plan: Layout | None) -> Layout:
        if hasattr(origin.value, "placements"):
            return _by_placements(origin.value, group)
        if by_plan:
            return by_plan
        if is_declared(origin.names, declared):
            return REPLICATED
        variable = re.sub(r".*@\d+\.", "", origin.names[0])
        is_model_input = is_sharded_model and variable in MODEL_INPUTS
        return REPLICATED if is_model_input else undeclared(origin.names[0])

    return list(map(layout_of, origins, planned))


def is_declared(names: Sequence[str], declared: Sequence[str]) -> bool:
    return any(fnmatchcase(name, glob) for name in names for glob in declared)


def _by_placements(tensor: Any, group: Group) -> Layout:
    mesh, members = tensor.device_mesh, dist.get_process_group_ranks(group.handle)
    for dim, placement in enumerate(tensor.placements):
        if dist.get_process_group_ranks(mesh.get_group(dim)) == members:
            if placement.is_replicate():
                return REPLICATED
            if placement.is_partial():
                return PARTIAL if placement.reduce_op == "sum" else UNKNOWN
            return Layout(Kind.VARYING, placement.dim % tensor.ndim)
    covers = set(members) <= set(mesh.mesh.flatten().tolist())
    return REPLICATED if covers and all(p.is_replicate() for p in tensor.placements) else UNKNOWN


def _by_plan(origin: Origin, group: Group) -> Layout | None:
    if not origin.modules:
        return None
    owner = origin.modules[-1]
    own = (*owner.named_parameters(recurse=False), *owner.named_buffers(recurse=False))
    name = next((name for name, tensor in own if tensor is origin.value), None)
    is_number = not hasattr(origin.value, "shape") or origin.value.ndim == 0
    if name is None and not is_number:
        return None
    if (slices := Slices.of(owner)) and slices.group == group:
        return Layout(Kind.VARYING, slices.dims[name]) if name in slices.dims else REPLICATED
    for model in origin.modules:
        if _tp_size(model) == group.size and hasattr(model, "_tp_plan"):
            return UNKNOWN if _is_in_plan(model, origin.names[0]) else REPLICATED
    return None


def _tp_size(module: nn.Module) -> int:
    """By transformers' own sharding."""
    settings = getattr(getattr(module, "config", None), "distributed_config", None)
    return getattr(settings, "tp_size", None) or getattr(module, "_tp_size", None) or 1


def plan_key(name: str) -> str:
    """As transformers' plans spell a name: with a star for each layer's number."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def _is_in_plan(model: nn.Module, name: str) -> bool:
    """Whether a plain tensor may be a slice all the same, as a quantised layer's scales are."""
    plans: list[Any] = [getattr(model, plan, None) or {} for plan in ("_tp_plan", "_ep_plan")]
    generic = "." + plan_key(name)
    return any(
        not style.startswith("replicate") and path.endswith(f".{key}")
        for plan in plans
        for key, style in plan.items()
        for path in (generic, generic.rpartition(".")[0])
    )
