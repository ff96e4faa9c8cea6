"""The decisions that the ranks of a process group take together."""

from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from specfx.ir.comm.channel import channel_of
from specfx.ir.comm.groups import Group
from specfx.parallel.ledger import turn_page


class GroupRanks:
    """Host values travel over gloo, so that agreeing never waits for an accelerator."""

    def __init__(self, group: Group) -> None:
        self._group, self._channel = group, channel_of(group)
        self._has_devices = group.has_device_backend

    def call(self) -> AbstractContextManager[None]:
        return self._channel.call(vouches=True, always_tells=True)

    def callback(self) -> AbstractContextManager[None]:
        return self._channel.handing_over()

    def barrier(self) -> None:
        self._channel.barrier("the end of a joint task")

    def least(self, values: list[int]) -> list[int]:
        least: list[int] = self._all_gather(values, "the least").amin(0).tolist()
        return least

    def leaders(self, values: list[int]) -> list[int]:
        first: list[int] = self._all_gather(values, "the first rank's").select(0, 0).tolist()
        return first

    def leaders_tensor(self, tensor: Tensor) -> Tensor:
        if tensor.is_cpu:
            return tensor.new_tensor(self.leaders(tensor.flatten().tolist())).view(tensor.shape)
        shared = tensor.clone(memory_format=torch.contiguous_format)
        self._channel.count_device_work()
        with self._group.waiting("a broadcast"):
            dist.broadcast(shared, group=self._group.handle, group_src=0)
        return shared

    def everyones(self, value: Any) -> list[Any]:
        return self._channel.all_gather_object(value, "an exchange of settings")

    def start_compiling(self) -> None:
        turn_page(self._group)

    def _all_gather(self, values: list[int], choice: str) -> Tensor:
        if self._has_devices:  # a replayed step launches collectives that nobody counts
            self._channel.count_device_work()
        size, what = self._group.size, f"a joint decision for {choice} of {len(values)} numbers"
        table = torch.tensor([values] * size, dtype=torch.int64, device="cpu")
        self._channel.exchange(what, [table[self._group.rank]] * size, list(table))
        return table
