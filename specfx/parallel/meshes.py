"""From what a user passes as a mesh or a group to the process groups that specfx uses."""

from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from specfx.errors import ArgumentError
from specfx.ir.comm.groups import Group

_OTHER_PURPOSES = {
    "dp": "data",
    "fsdp": "data",
    "dp_shard": "data",
    "dp_replicate": "data",
    "pp": "pipeline",
    "cp": "context",
}


class Grid(NamedTuple):
    """This rank's groups: the ranks of its pipeline stage, and its counterpart in each stage."""

    tp: Group | None = None
    pp: Group | None = None


def grid_of(mesh: Any) -> Grid:
    """Of a Speculator's mesh, which may have a dimension named "pp"."""
    if isinstance(mesh, Grid):
        return mesh
    names = (mesh.mesh_dim_names or ()) if isinstance(mesh, DeviceMesh) else ()
    if "pp" not in names:
        return Grid(Group(group_name(mesh)))
    others, stages = tuple(name for name in names if name != "pp"), mesh.get_group("pp")
    tp = Group(group_name(mesh[others])) if others else None
    return Grid(tp, Group(stages.group_name) if stages.size() > 1 else None)


def new_grid(tp: int, pp: int) -> Grid:
    """Of all ranks, with the world's timeout. A stage's ranks are neighbours, as on one host."""
    world = Group(group_name(None))
    if 1 in (tp, pp):
        return Grid(world) if pp == 1 else Grid(pp=world)
    stages = [list(range(first, first + tp)) for first in range(0, tp * pp, tp)]
    timeout = timedelta(seconds=world.timeout)
    with world.waiting("the making of the stages' groups"):
        made = [
            dist.new_subgroups_by_enumeration(members, timeout)[0]
            for members in (stages, [*map(list, zip(*stages, strict=True))])
        ]
    return Grid(*(Group(each.group_name) for each in made))


def group_name(mesh: Any) -> str:
    """`mesh` is a DeviceMesh, a ProcessGroup, or None for all ranks. Dynamo can trace this."""
    if isinstance(mesh, DeviceMesh):
        mesh = mesh.get_group(_tensor_dim(mesh))
    elif mesh is None:
        if not dist.is_initialized():
            raise ArgumentError("there is no process group: call init_process_group first")
        mesh = dist.group.WORLD
    if not isinstance(mesh, dist.ProcessGroup):
        raise ArgumentError(
            f"expected a DeviceMesh or a ProcessGroup that this rank is in, not {mesh!r}"
        )
    return mesh.group_name


def device_of(mesh: Any) -> str | None:
    """Where a mesh wants its models. A bare group does not say."""
    return mesh.device_type if isinstance(mesh, DeviceMesh) else None


def _tensor_dim(mesh: DeviceMesh) -> int:
    names = mesh.mesh_dim_names or (None,) * mesh.ndim
    used = [dim for dim in range(mesh.ndim) if mesh.size(dim) > 1] or [mesh.ndim - 1]
    if len(used) > 1:
        shape = " x ".join(f"{names[d] or f'dimension {d}'}={mesh.size(d)}" for d in used)
        raise ArgumentError(
            f"a mesh of {shape} is not supported: specfx shards over one dimension; "
            'pass that one, such as mesh["tp"]'
        )
    name = names[used[0]]
    if name in _OTHER_PURPOSES and mesh.size() > 1:
        raise ArgumentError(
            f"the mesh dimension {name!r} is for {_OTHER_PURPOSES[name]} parallelism, which "
            + ("only a Speculator runs" if name == "pp" else "is not supported")
            + '; pass a tensor-parallel one, such as mesh["tp"]'
        )
    return used[0]
