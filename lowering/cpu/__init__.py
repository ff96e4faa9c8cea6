"""The CPU lowering: each run of ops that have kernels becomes one call into C++."""

import platform
from collections.abc import Mapping, Sequence, Set
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from specfx.errors import Unavailable
from specfx.ir import ops
from specfx.ir.comm.fused import fused_nodes, unfuse
from specfx.ir.comm.groups import Group
from specfx.ir.comm.sharing import ON_SEVERAL_HOSTS
from specfx.ir.graph import main_device, value_of
from specfx.ir.report import PassRecord
from specfx.lowering.base import Kernel, Lowering
from specfx.lowering.cpu import build, glue, int8, overlap, packed, picks, ranks
from specfx.lowering.cpu.abi import MAX_DIMS
from specfx.lowering.cpu.kernels import KERNELS, WITHOUT_PRODUCTS
from specfx.lowering.cpu.program import Program
from specfx.lowering.packed import move_to_users
from specfx.lowering.segments import fuse_segments

_CPU, _META = torch.device("cpu"), torch.device("meta")


class CpuLowering(Lowering):
    name, title = "cpu", "CPU kernels"
    reads_int8 = rounds_activations = True
    readers, holding = packed.READERS, "with float32 logits"

    def kernels(self, device: torch.device) -> Mapping[Any, Kernel]:
        return KERNELS

    def start_loading(self, dtype: torch.dtype, packed: bool) -> None:
        build.start_loading(build.libraries_for([dtype], packed))

    def environment(self, device: torch.device) -> object:
        return platform.machine(), torch.backends.cpu.get_cpu_capability()

    def refusal(self, op: Any, arguments: Sequence[Any], device: torch.device) -> str | None:
        if any(isinstance(each, Tensor) and each.ndim > MAX_DIMS for each in arguments):
            return f"the kernel takes 1 to {MAX_DIMS} dimensions"
        return super().refusal(op, arguments, device)

    def takes_in(self, graph: Graph) -> Set[Node]:
        device = _device_of(graph)
        kernels = self._accepted(graph, device, record := PassRecord(self.name))
        if group := self._group_in_plan(graph, record):
            kernels += ranks.accepted(graph, group, device.type, record)
        return glue.between({*kernels}, device.type)

    def lower(
        self, graph: Graph, moe_comm: str | None = None, int8_weights: Set[Node] | None = None
    ) -> PassRecord:
        record, device = PassRecord(self.name), _device_of(graph)
        is_a_variant = bool(fused_nodes(graph))  # only the sequence-parallel pass makes those
        unfuse(graph)
        if group := self._group_in_plan(graph, record):
            ranks.read_tokens_in_place(graph, group, record)
        picks.pick_early(graph, device.type)
        move_to_users(graph)  # so that no segment ends between the two
        accepted = self._accepted(graph, device, record)
        if int8_weights is not None:
            int8.mark(accepted, int8_weights, record)
        joint = ranks.accepted(graph, group, device.type, record) if group else []
        if accepted or joint:
            programs = self._programs(_libraries_for(accepted) if device == _CPU else ())
            kernels = ranks.fuse_with_norms({*accepted, *joint})
            if is_a_variant and self.why_unshared == ON_SEVERAL_HOSTS:
                kernels -= overlap.pipeline(graph, kernels, programs, record)
            small = map(glue.in_row_order, sorted(glue.between(kernels, device.type)))
            fuse_segments(graph, {*kernels, *small}, programs)
        return record

    def run(self, op: Any, *arguments: Any) -> Tensor:
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        if not tensors[0].is_cpu:
            raise Unavailable(f"they cannot read a tensor on {tensors[0].device.type}")
        return _alone(op, len(tensors), arguments[len(tensors) :])(tensors, ())[0]

    def _group_in_plan(self, graph: Graph, record: PassRecord) -> Group | None:
        joins = ranks.can_join_the_plan(graph, self.group, self.why_unshared, record)
        return self.group if joins else None

    def _programs(self, libraries: Sequence[str]) -> partial[Program]:
        if libraries[1:]:
            build.start_loading(libraries)
        for library in libraries:
            build.load_library(library)  # which may fail, and then the graph must be as it was
        return partial(Program, refusal=partial(self.refusal, device=_META), libraries=libraries)


def _libraries_for(kernels: Sequence[Node]) -> tuple[str, ...]:
    widenings = {node for node in kernels if node.target in ops.WIDENINGS}
    readers = {*filter(int8.is_marked, kernels), *(user for n in widenings for user in n.users)}
    others = (n for n in {*kernels} - widenings - readers if n.target not in WITHOUT_PRODUCTS)
    return build.libraries_for({value_of(node.args[0]).dtype for node in others}, bool(readers))


def _device_of(graph: Graph) -> torch.device:
    return _META if main_device(graph) == _META else _CPU  # the former is only inspected


@lru_cache(maxsize=64)
def _alone(op: Any, count: int, constants: tuple[Any, ...]) -> Program:
    """The program of one op, whose `count` tensors come before its constants."""
    segment = Graph()
    inputs = [segment.placeholder(f"input{index}") for index in range(count)]
    segment.output([segment.call_function(op, (*inputs, *constants))])
    return CpuLowering()._programs(["plain"])(segment)
