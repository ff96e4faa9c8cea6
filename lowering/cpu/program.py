"""A segment at run time: find the plan for these sizes, and replay it in one native call."""

from collections.abc import Sequence
from ctypes import byref, c_int, c_void_p, cast
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from specfx.errors import ArgumentError
from specfx.ir.comm.channel import channel_of
from specfx.ir.comm.groups import Group
from specfx.ir.sampling import RANGES, out_of_range
from specfx.lowering.cpu.abi import Status
from specfx.lowering.cpu.bindings import Binder, addresses_of
from specfx.lowering.cpu.build import load_library
from specfx.lowering.cpu.collectives import PLANS
from specfx.lowering.cpu.plan import Plan, Planner
from specfx.lowering.cpu.templates import Refusal


class Program:
    """It loads these `libraries` at once, and any other if a call's dtypes should need it."""

    def __init__(self, segment: Graph, refusal: Refusal, libraries: Sequence[str]) -> None:
        self.__name__ = "cpu_program"  # how FX prints the call
        self.graph, self._refusal, self._libraries = segment, refusal, libraries
        self._loaded = {name: load_library(name) for name in libraries}
        self._finders: dict[frozenset[str], Any] = {}
        names = (node.args[-1] for node in segment.nodes if node.target in PLANS)
        self._group = next(map(Group, map(str, names)), None)  # of its collectives

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self.graph, self._refusal, self._libraries)

    def __call__(self, tensors: Sequence[Tensor], numbers: Sequence[int]) -> list[Tensor]:
        plan, addresses, copies = self._bind(tensors, numbers)
        outputs = [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in plan.outputs]
        arena = torch.empty(plan.arena_bytes, dtype=torch.uint8, device="cpu")
        bases = addresses + addresses_of(outputs)
        bases.extend(copies.addresses if copies else ())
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
        finders = self._finders.get(plan.libraries) or self._finders_in(plan.libraries)
        given = plan.calls, plan.num_calls, bases, torch.get_num_threads(), finders
        run, next_call = partial(self._loaded["plain"].specfx_run, *given), byref(c_int())
        if self._group is None:
            return int(run(None, next_call))
        return int(channel_of(self._group).lend(lambda link: run(link, next_call)))

    def _finders_in(self, libraries: frozenset[str]) -> Any:
        self._loaded |= {name: load_library(name) for name in libraries - self._loaded.keys()}
        finders = [cast(self._loaded[name].specfx_find, c_void_p) for name in libraries]
        return self._finders.setdefault(libraries, (c_void_p * len(finders))(*finders))

    @cached_property
    def _bind(self) -> Binder:
        return Binder(Planner(self.graph, self._refusal))
