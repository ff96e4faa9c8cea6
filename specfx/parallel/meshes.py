"""From what a user passes as a mesh or a group to the one process group that specfx uses."""

from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from specfx.errors import ArgumentError

_OTHER_PURPOSES = {
    "dp": "data",
    "fsdp": "data",
    "dp_shard": "data",
    "dp_replicate": "data",
    "pp": "pipeline",
    "cp": "context",
}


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
            f"the mesh dimension {name!r} is for {_OTHER_PURPOSES[name]} parallelism, which is "
            'not supported; pass a tensor-parallel one, such as mesh["tp"]'
        )
    return used[0]
