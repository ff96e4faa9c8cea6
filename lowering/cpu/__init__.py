"""The CPU lowering: each run of ops that have kernels becomes one call into C++."""

from torch.fx import Graph

from specfx.ir import ops
from specfx.ir.fused import unfuse
from specfx.ir.graph import source_line, value_of
from specfx.ir.report import Declined, StageRecord
from specfx.lowering.cpu import glue
from specfx.lowering.cpu.build import BuildError, load_library
from specfx.lowering.cpu.kernels import refusal
from specfx.lowering.cpu.program import Program
from specfx.lowering.cpu.segments import fuse_segments

__all__ = ["BuildError", "lower"]


def lower(graph: Graph) -> StageRecord:
    record = StageRecord("cpu")
    unfuse(graph)  # on a CPU, sending is work for the same cores, so there is nothing to overlap
    accepted = set()
    for node in graph.nodes:
        if name := ops.NAMES.get(node.target):
            if reason := refusal(node.target, value_of(node.args), device="cpu"):
                record.declined.append(
                    Declined(name, f"runs its reference: {reason}", source_line(node))
                )
            else:
                accepted.add(node)
                record.changed[name] += 1
    if accepted:
        library = load_library()
        members = accepted | glue.between(graph, accepted)
        fuse_segments(graph, members, lambda segment: Program(segment, library))
    return record
