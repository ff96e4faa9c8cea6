"""A segment at run time: find the plan for these sizes, and replay it in one native call."""

import ctypes
from array import array
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from specfx.ir.errors import ArgumentError
from specfx.lowering.cpu.abi import Status
from specfx.lowering.cpu.plan import Plan, make_plan

_MAX_PLANS = 64


class Program:
    """Reads addresses anew at each call, so weights can change and threads can share it."""

    def __init__(self, segment: Graph, library: ctypes.CDLL) -> None:
        self.__name__ = "cpu_program"  # how FX prints the call
        self._segment, self._run = segment, library.specfx_run
        inputs = segment.find_nodes(op="placeholder")
        self._varying = [index for index, node in enumerate(inputs) if not node.meta["guarded"]]
        self._plans: dict[tuple[Any, ...], Plan] = {}

    def __call__(self, *inputs: Any) -> list[Tensor]:
        plan = self._plan_for(inputs)
        outputs = [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in plan.outputs]
        arena = torch.empty(plan.arena_bytes, dtype=torch.uint8, device="cpu")
        tensors = [*map(inputs.__getitem__, plan.tensor_inputs), *outputs, arena]
        bases = array("Q", map(Tensor.data_ptr, tensors))
        status = self._run(
            plan.calls, plan.num_calls, bases.buffer_info()[0], torch.get_num_threads()
        )
        if status == Status.OUT_OF_MEMORY:
            raise MemoryError("a specfx kernel could not allocate its working memory")
        if status == Status.BAD_SLOT:
            raise ArgumentError("cached_attention was given a position outside its cache")
        return outputs

    def _plan_for(self, inputs: tuple[Any, ...]) -> Plan:
        varying = map(inputs.__getitem__, self._varying)
        key = tuple([(v.shape, v.stride()) if isinstance(v, Tensor) else v for v in varying])
        # Taken out and put back, so that the dictionary's order is that of last use.
        plan = self._plans.pop(key, None) or make_plan(self._segment, inputs)
        self._plans[key] = plan
        if len(self._plans) > _MAX_PLANS:
            self._plans.pop(next(iter(self._plans.copy())), None)
        return plan
