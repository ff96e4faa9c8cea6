"""The CPU lowering: each run of ops that have kernels becomes one call into C++."""

from collections.abc import Set

from torch.fx import Graph, Node

from specfx.ir.comm.fused import unfuse
from specfx.ir.graph import main_device, value_of
from specfx.ir.report import StageRecord
from specfx.lowering.cpu import glue, int8
from specfx.lowering.cpu.build import BuildError, load_library
from specfx.lowering.cpu.kernels import refusal
from specfx.lowering.cpu.program import Program
from specfx.lowering.cpu.segments import fuse_segments
from specfx.lowering.operands import accepted_ops

__all__ = ["BuildError", "lower"]


def lower(graph: Graph, int8_weights: Set[Node] | None = None) -> StageRecord:
    record = StageRecord("cpu")
    unfuse(graph)  # on a CPU, sending is work for the same cores, so there is nothing to overlap
    device = "meta" if main_device(graph).type == "meta" else "cpu"  # the former is only inspected
    accepted = accepted_ops(graph, record, lambda n: refusal(n.target, value_of(n.args), device))
    if int8_weights is not None:
        int8.mark(accepted, int8_weights, record)
    if accepted:
        library = load_library() if device == "cpu" else None
        members = {*accepted, *glue.between(graph, set(accepted), device)}
        fuse_segments(graph, members, lambda segment: Program(segment, library))
    return record
