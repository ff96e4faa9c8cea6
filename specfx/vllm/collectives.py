"""specfx's collectives over vLLM's communicator, which its CUDA graphs know how to capture."""

import weakref

from torch import Tensor

from specfx.ir.comm.groups import Group
from specfx.ir.comm.transport import NATIVE, in_whole_shards, set_transport
from specfx.vllm import private


def adopt_group() -> Group | None:
    """The tensor-parallel group, if it has several ranks."""
    theirs = private.tensor_parallel_group()
    if theirs.world_size == 1:
        return None
    private.spell_sums_as_ops(theirs)
    sums_in_place = private.sums_in_place(theirs)
    group, theirs = Group(theirs.device_group.group_name), weakref.proxy(theirs)

    def reduce_scatter(partial: Tensor, ranks: Group) -> Tensor:
        shard: Tensor = theirs.reduce_scatter(in_whole_shards(partial, ranks.size), 0)
        return shard

    def all_gather(shard: Tensor, count: int, _: Group) -> Tensor:
        whole: Tensor = theirs.all_gather(shard, 0)
        return whole[:count]

    def all_reduce(partial: Tensor, _: Group) -> Tensor:
        total: Tensor = theirs.all_reduce(partial.clone() if sums_in_place else partial)
        return total

    own = {"reduce_scatter": reduce_scatter, "all_gather": all_gather, "all_reduce": all_reduce}
    set_transport(group, NATIVE._replace(**own))  # type: ignore[arg-type]
    return group
