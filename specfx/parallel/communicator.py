"""The collectives by which the ranks of a group take their decisions together."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from specfx.ir.comm.channel import channel_of
from specfx.ir.comm.groups import Group
from specfx.parallel.ledger import next_epoch
from specfx.parallel.sameness import require_same


class Communicator:
    """Gives every rank the same answer, where timings and near ties would make them differ.

    This class is for a rank that is alone, and `GroupCommunicator` for several.
    """

    size = 1

    def call(self) -> AbstractContextManager[None]:
        """Other threads wait for this block. An error ends it on all ranks that are still in it."""
        return nullcontext()

    def callback(self) -> AbstractContextManager[None]:
        """Within a call, around the user's code, for whose inputs the call does not answer."""
        return nullcontext()

    def barrier(self) -> None:
        pass

    def all_reduce_min(self, values: list[int]) -> list[int]:
        return values

    def broadcast(self, values: list[int]) -> list[int]:
        """From rank 0."""
        return values

    def broadcast_tensor(self, tensor: Tensor) -> Tensor:
        """Rank 0's integers, which stay on their device."""
        return tensor

    def all_gather_object(self, value: Any) -> list[Any]:
        """Too slow for a round, but takes any object."""
        return [value]

    def start_compiling(self) -> None:
        """All ranks are about to compile, so earlier graphs say nothing about the next one."""

    def any(self, condition: bool) -> bool:
        return not self.all_reduce_min([int(not condition)])[0]

    def require_equal(self, settings: Mapping[str, Any]) -> None:
        with self.call():
            require_same(self.all_gather_object(settings))

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block fails on one rank it fails on all, rather than leave them waiting."""
        with self.call():
            yield
            self.barrier()


def communicator_for(group: Group | None) -> Communicator:
    return GroupCommunicator(group) if group and group.size > 1 else Communicator()


class GroupCommunicator(Communicator):
    """Sends host values over gloo, so that agreeing never waits for an accelerator."""

    def __init__(self, group: Group) -> None:
        self._group, self._channel, self.size = group, channel_of(group), group.size
        self._has_devices = group.has_device_backend

    def call(self) -> AbstractContextManager[None]:
        return self._channel.call(vouches=True, always_tells=True)

    def callback(self) -> AbstractContextManager[None]:
        return self._channel.handing_over()

    def barrier(self) -> None:
        self._channel.barrier("the end of a joint task")

    def all_reduce_min(self, values: list[int]) -> list[int]:
        least: list[int] = self._all_gather(values, "the least").amin(0).tolist()
        return least

    def broadcast(self, values: list[int]) -> list[int]:
        first: list[int] = self._all_gather(values, "the first rank's").select(0, 0).tolist()
        return first

    def broadcast_tensor(self, tensor: Tensor) -> Tensor:
        if tensor.is_cpu:
            return tensor.new_tensor(self.broadcast(tensor.flatten().tolist())).view(tensor.shape)
        shared = tensor.clone(memory_format=torch.contiguous_format)
        self._channel.count_device_work()
        with self._group.waiting("a broadcast"):
            dist.broadcast(shared, group=self._group.handle, group_src=0)
        return shared

    def all_gather_object(self, value: Any) -> list[Any]:
        return self._channel.all_gather_object(value, "an exchange of settings")

    def start_compiling(self) -> None:
        next_epoch(self._group)

    def _all_gather(self, values: list[int], choice: str) -> Tensor:
        if self._has_devices:  # a replayed step launches collectives that nobody counts
            self._channel.count_device_work()
        what = f"a joint decision for {choice} of {len(values)} numbers"
        table = torch.tensor([values] * self.size, dtype=torch.int64, device="cpu")
        self._channel.exchange(what, [table[self._group.rank]] * self.size, list(table))
        return table
