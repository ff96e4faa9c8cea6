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
    leader = 0  # the rank whose drafts and verdicts count

    @property
    def is_near(self) -> bool:
        """Whether a joint decision takes only microseconds."""
        return True

    @property
    def stage(self) -> "Communicator":
        """Of the ranks that hold the same layers as this one."""
        return self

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
        """From the leader."""
        return values

    def broadcast_tensor(self, tensor: Tensor) -> Tensor:
        """The leader's integers, which stay on their device."""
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


def communicator_for(group: Group | None, stages: Group | None = None) -> Communicator:
    own = GroupCommunicator(group) if group and group.size > 1 else Communicator()
    return PipelineCommunicator(own, stages) if stages else own


class GroupCommunicator(Communicator):
    """Sends host values over the group's channel, so that agreeing never waits for a device."""

    def __init__(self, group: Group, uses_devices: bool = True) -> None:
        self._group, self._channel, self.size = group, channel_of(group), group.size
        self._has_devices = uses_devices and group.has_device_backend

    @property
    def is_near(self) -> bool:
        return self._channel.shares_memory

    @contextmanager
    def call(self) -> Iterator[None]:
        with self._channel.call(vouches=True, always_tells=True):
            try:
                yield
            finally:  # the user may destroy the group next
                self._group.drop_graphs()

    def callback(self) -> AbstractContextManager[None]:
        return self._channel.handing_over()

    def barrier(self) -> None:
        self._channel.barrier("the end of a joint task")

    def all_reduce_min(self, values: list[int]) -> list[int]:
        return [min(each) for each in zip(*self.all_gather(values, "the least"), strict=True)]

    def broadcast(self, values: list[int]) -> list[int]:
        return self.all_gather(values, "the first rank's")[0]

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

    def all_gather(self, values: list[int], choice: str) -> list[list[int]]:
        if self._has_devices:  # a replayed step launches collectives that nobody counts
            self._channel.count_device_work()
        what = f"a joint decision for {choice} of {len(values)} numbers"
        table = torch.tensor([values] * self.size, dtype=torch.int64, device="cpu")
        self._channel.exchange(what, [table[self._group.rank]] * self.size, list(table))
        return table.tolist()


class PipelineCommunicator(Communicator):
    """Decides within each stage, and then across the stages. The last stage leads.

    A failure spreads the same way: each rank that hears of one tells both of its groups.
    """

    def __init__(self, stage: Communicator, stages: Group) -> None:
        self._stage, self._across = stage, GroupCommunicator(stages, uses_devices=False)
        self.size, self.leader = stage.size * stages.size, stage.size * (stages.size - 1)

    @property
    def is_near(self) -> bool:
        return self._stage.is_near and self._across.is_near

    @property
    def stage(self) -> Communicator:
        return self._stage

    @contextmanager
    def call(self) -> Iterator[None]:
        with self._across.call(), self._stage.call():
            yield

    @contextmanager
    def callback(self) -> Iterator[None]:
        with self._across.callback(), self._stage.callback():
            yield

    def barrier(self) -> None:
        self._stage.barrier()
        self._across.barrier()

    def all_reduce_min(self, values: list[int]) -> list[int]:
        return self._across.all_reduce_min(self._stage.all_reduce_min(values))

    def broadcast(self, values: list[int]) -> list[int]:
        return self._across.all_gather(self._stage.broadcast(values), "the last stage's")[-1]

    def broadcast_tensor(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cpu:  # a rank that has failed would leave this device waiting for ever
            self._stage.barrier()
        return tensor.new_tensor(self.broadcast(tensor.flatten().tolist())).view(tensor.shape)

    def all_gather_object(self, value: Any) -> list[Any]:
        by_stage = self._across.all_gather_object(self._stage.all_gather_object(value))
        return [each for stage in by_stage for each in stage]
