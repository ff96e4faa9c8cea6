"""The decisions that the ranks of a process group take together."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from specfx.ir.groups import Group
from specfx.ir.transport import exchange_numbers
from specfx.parallel.ledger import turn_page


class GroupRanks:
    """Host values travel over gloo, so that agreeing never waits for an accelerator."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._host = group if group.has_gloo else group.twin("gloo")

    def least(self, values: list[int]) -> list[int]:
        least: list[int] = exchange_numbers(values, self._host).amin(0).tolist()
        return least

    def leaders(self, values: list[int]) -> list[int]:
        first: list[int] = exchange_numbers(values, self._host)[0].tolist()
        return first

    def leaders_tensor(self, tensor: Tensor) -> Tensor:
        if tensor.is_cpu:
            return tensor.new_tensor(self.leaders(tensor.flatten().tolist())).view(tensor.shape)
        shared = tensor.clone(memory_format=torch.contiguous_format)
        with self._group.waiting("a broadcast"):
            dist.broadcast(shared, group=self._group.handle, group_src=0)
        return shared

    def everyones(self, value: Any) -> list[Any]:
        values = [None] * self._host.size
        with self._host.waiting("an exchange of settings"):
            dist.all_gather_object(values, value, self._host.handle)
        return values

    def start_compiling(self) -> None:
        turn_page(self._group)
