"""Move rows between ranks, in the way that is cheapest for the process group.

Of T rows, rank r owns those from r * ceil(T / W) on, so the last ranks may own fewer, or none.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from specfx.ir.comm.channel import channel_of
from specfx.ir.comm.groups import Group
from specfx.ir.ops.definition import accumulation_dtype

ONE_ROUND_BYTES = 1 << 18  # below this, a second round of messages costs more than it saves


def rows_per_rank(count: int, size: int) -> int:
    return (count + size - 1) // size


def parts_of(whole: Tensor, size: int) -> list[Tensor]:
    """Each rank's rows, as views."""
    rows = rows_per_rank(len(whole), size)
    return [whole[rank * rows : (rank + 1) * rows] for rank in range(size)]


def padded(part: Tensor, rows: int) -> Tensor:
    """A copy, with rows of zeros at its end."""
    result = part.new_empty((rows, *part.shape[1:]))
    result[: len(part)] = part
    result[len(part) :] = 0
    return result


def in_whole_shards(rows: Tensor, size: int) -> Tensor:
    """Contiguous, and padded only if the ranks cannot share them equally."""
    count = len(rows)
    return padded(rows, rows_per_rank(count, size) * size) if count % size else rows.contiguous()


def described(collective: str, dtype: torch.dtype, *shape: object) -> str:
    """A round's label. The CPU's kernels use the same, so that they can meet an eager rank."""
    return f"{collective} of {' x '.join(map(str, shape))} {str(dtype).removeprefix('torch.')}"


def _sum_over_ranks(group: Group, during: str, outgoing: list[Tensor], out: Tensor) -> None:
    own = outgoing[group.rank]
    terms = [own if rank == group.rank else torch.empty_like(own) for rank in range(group.size)]
    channel_of(group).exchange(during, outgoing, terms)
    add_in_order(terms, out)


def add_in_order(terms: Sequence[Tensor], out: Tensor) -> None:
    """Add in the order of the ranks, so that a row's sum does not depend on who computes it."""
    if len(terms) == 2:
        torch.add(*terms, out=out)
    else:
        wide = accumulation_dtype(out.dtype) if out.is_floating_point() else out.dtype
        total = terms[0].to(wide, copy=True)
        for term in terms[1:]:
            total += term
        out.copy_(total)


def _direct_reduce_scatter(partial: Tensor, group: Group) -> Tensor:
    parts = parts_of(partial, group.size)
    shard, real = torch.empty_like(parts[0]), len(parts[group.rank])
    during = described("a reduce-scatter", partial.dtype, *partial.shape)
    _sum_over_ranks(group, during, parts, shard[:real])
    shard[real:] = 0
    return shard


def _direct_all_gather(shard: Tensor, count: int, group: Group) -> Tensor:
    whole = shard.new_empty((count, *shard.shape[1:]))
    parts = parts_of(whole, group.size)
    own = parts[group.rank].copy_(shard[: len(parts[group.rank])])
    during = described("an all-gather", whole.dtype, *whole.shape)
    channel_of(group).exchange(during, [own] * group.size, parts)
    return whole


def _direct_all_reduce(partial: Tensor, group: Group) -> Tensor:
    total = torch.empty_like(partial)
    during = described("an all-reduce", partial.dtype, *partial.shape)
    if partial.nbytes < ONE_ROUND_BYTES:
        _sum_over_ranks(group, during, [partial] * group.size, total)
    else:
        terms, parts = (parts_of(each.view(-1), group.size) for each in (partial, total))
        _sum_over_ranks(group, during, terms, parts[group.rank])
        channel_of(group).exchange(f"the sums of {during}", [parts[group.rank]] * group.size, parts)
    return total


def _direct_all_to_all(rows: Tensor, sent: list[int], received: list[int], group: Group) -> Tensor:
    arrived = rows.new_empty((sum(received), *rows.shape[1:]))
    outgoing, incoming = list(rows.split(sent)), list(arrived.split(received))
    incoming[group.rank].copy_(outgoing[group.rank])
    during = described("an all-to-all", rows.dtype, "rows", *rows.shape[1:])
    channel_of(group).exchange(during, outgoing, incoming)
    return arrived


def _native_reduce_scatter(partial: Tensor, group: Group) -> Tensor:
    even = in_whole_shards(partial, group.size)
    shard = partial.new_empty((len(even) // group.size, *partial.shape[1:]))
    with group.waiting("a reduce-scatter"):
        group.handle._reduce_scatter_base(shard, even).wait()
    return shard


def _native_all_gather(shard: Tensor, count: int, group: Group) -> Tensor:
    whole = shard.new_empty((len(shard) * group.size, *shard.shape[1:]))
    with group.waiting("an all-gather"):
        group.handle._allgather_base(whole, shard).wait()
    return whole[:count]


def _native_all_reduce(partial: Tensor, group: Group) -> Tensor:
    total = partial.clone()
    with group.waiting("an all-reduce"):
        group.handle.allreduce([total]).wait()
    return total


def _native_all_to_all(rows: Tensor, sent: list[int], received: list[int], group: Group) -> Tensor:
    arrived = rows.new_empty((sum(received), *rows.shape[1:]))
    with group.waiting("an all-to-all"):
        group.handle.alltoall_base(arrived, rows, received, sent).wait()
    return arrived


class Transport(NamedTuple):
    """Each takes a contiguous tensor of rows, leaves it as it is, and returns a new one."""

    reduce_scatter: Callable[[Tensor, Group], Tensor]
    all_gather: Callable[[Tensor, int, Group], Tensor]
    all_reduce: Callable[[Tensor, Group], Tensor]
    all_to_all: Callable[[Tensor, list[int], list[int], Group], Tensor]  # rows to, and from, each


# gloo's reduce-scatter is an all-reduce in disguise, and its all-gather copies twice.
DIRECT = Transport(
    _direct_reduce_scatter, _direct_all_gather, _direct_all_reduce, _direct_all_to_all
)
NATIVE = Transport(
    _native_reduce_scatter, _native_all_gather, _native_all_reduce, _native_all_to_all
)


_own_transports: WeakKeyDictionary[Any, Transport] = WeakKeyDictionary()


def set_transport(group: Group, transport: Transport) -> None:
    """For a group that a host made, and has faster ways with."""
    _own_transports[group.handle] = transport


def uses_channel(group: Group) -> bool:
    """A host keeps its own ranks in step, and imagined ranks need nothing."""
    return group.handle not in _own_transports and not group.is_fake


def why_unshared(group: Group) -> str | None:
    """Why the group's ranks do not talk through shared memory. Imagined ones are on one host."""
    if group.handle in _own_transports:
        return "the serving engine carries the collectives"
    if group.is_fake or (channel := channel_of(group)).shares_memory:
        return None
    return channel.why_gloo or "the ranks had not yet met when the graph was compiled"


def transport_for(tensor: Tensor, group: Group) -> Transport:
    if _own_transports and (own := _own_transports.get(group.handle)):
        return own
    if tensor.is_cpu and group.has_gloo:
        return DIRECT
    if not group.is_fake:
        channel_of(group).before_device_work()
    return NATIVE
