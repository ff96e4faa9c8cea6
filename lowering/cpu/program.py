"""A segment at run time: find the plan for these sizes, and replay it in one native call."""

from array import array
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_void_p
from functools import cached_property, partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from specfx.errors import ArgumentError
from specfx.ir.comm.channel import channel_of
from specfx.ir.comm.groups import Group
from specfx.ir.sampling import RANGES, out_of_range
from specfx.lowering.cpu.abi import Status
from specfx.lowering.cpu.build import load_library
from specfx.lowering.cpu.collectives import PLANS
from specfx.lowering.cpu.int8 import Copies
from specfx.lowering.cpu.plan import Plan, Planner
from specfx.lowering.cpu.signatures import same_kind_as
from specfx.lowering.cpu.templates import Refusal

_MAX_PLANS = 64

_shape_and_kind = attrgetter("shape", "dtype", "is_cpu")


class Program:
    """Reads addresses anew at each call, so weights can change and threads can share it."""

    def __init__(self, segment: Graph, refusal: Refusal, packed: bool, is_run: bool = True) -> None:
        self.__name__ = "cpu_program"  # how FX prints the call
        self.graph, self._refusal, self._packed = segment, refusal, packed
        self._library = load_library() if is_run else None
        self._find_packed = load_library("packed").specfx_find if is_run and packed else None
        self._plans: dict[tuple[Any, ...], Plan] = {}
        # The key of a small model's plan takes a tenth of its step to spell out.
        self._latest: dict[tuple[Any, ...], tuple[Callable[..., bool], Plan]] = {}
        self._copies: Copies | None = None
        names = (node.args[-1] for node in segment.nodes if node.target in PLANS)
        self._group = next(map(Group, map(str, names)), None)  # of its collectives

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self.graph, self._refusal, self._packed)

    def __call__(self, tensors: Sequence[Tensor], numbers: Sequence[int]) -> list[Tensor]:
        plan = self._plan_for(tensors, numbers)
        outputs = [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in plan.outputs]
        arena = torch.empty(plan.arena_bytes, dtype=torch.uint8, device="cpu")
        bases = array("Q", map(Tensor.data_ptr, (*tensors, *outputs)))
        plan.bounds.check(tensors, bases)
        if plan.rounded:
            copies = self._copies
            if not (copies and copies.are_current(plan.rounded, bases)):
                copies = self._copies = Copies(plan.rounded, tensors)
            bases.extend(copies.addresses)
        bases.append(arena.data_ptr())
        status = self._run(plan, c_void_p(bases.buffer_info()[0]))
        if status == Status.OUT_OF_MEMORY:
            raise MemoryError("a specfx kernel could not allocate its working memory")
        if status == Status.BAD_SLOT:
            raise ArgumentError("a layer was given a position outside its cache")
        if status == Status.BAD_ID:
            raise IndexError("an index is out of range for its table")
        if status >= Status.BAD_SETTING:
            raise out_of_range(list(RANGES)[status - Status.BAD_SETTING])
        return outputs

    def _run(self, plan: Plan, bases: c_void_p) -> int:
        assert self._library is not None  # a graph of meta tensors is lowered, but never run
        given = plan.calls, plan.num_calls, bases, torch.get_num_threads(), self._find_packed
        run, next_call = partial(self._library.specfx_run, *given), byref(c_int())
        if self._group is None:
            return int(run(None, next_call))
        return int(channel_of(self._group).lend(lambda link: run(link, next_call)))

    @cached_property
    def _planner(self) -> Planner:
        return Planner(self.graph, self._refusal)

    def _plan_for(self, tensors: Sequence[Tensor], numbers: Sequence[int]) -> Plan:
        # Weights too: Dynamo's guards can miss `weight.data = ...`, and some hosts drop guards.
        hint = (*numbers, tensors[0].shape)
        fits, plan = self._latest.get(hint, (None, None))
        if fits and plan and fits(*tensors):
            return plan
        if max(len(self._plans), len(self._latest)) >= _MAX_PLANS:
            self._plans.clear()  # those in use are soon made again
            self._latest.clear()
        key = (*numbers, *map(_shape_and_kind, tensors), *map(Tensor.stride, tensors))
        if (plan := self._plans.get(key)) is None:
            plan = self._plans[key] = self._planner(tensors, numbers)
        self._latest[hint] = same_kind_as(tensors), plan
        return plan
