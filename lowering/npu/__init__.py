"""The Ascend lowering: each op becomes calls of `torch.ops.npu`, among ATen's."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from specfx.ir.comm.fused import fused_nodes, matmuls_in, unfuse
from specfx.ir.comm.groups import Group
from specfx.ir.graph import main_device, name_of, source_line, value_of
from specfx.ir.report import Declined, StageRecord
from specfx.lowering import operands
from specfx.lowering.npu import limits, vendor
from specfx.lowering.npu.chips import ASSUMED, CHIPS, Chip
from specfx.lowering.npu.exchanges import methods_on
from specfx.lowering.npu.rewrite import SAMPLERS, Rewrite

__all__ = ["chip_named", "lower", "methods_on", "run_sampler"]

_NO_CHIP = Declined(
    "asking the chip", f"there is none, so an {ASSUMED.name} is assumed; npu_chip names another"
)


def chip_named(name: str) -> Chip:
    return CHIPS[name] if name in CHIPS else vendor.installed_chip() or ASSUMED


def lower(graph: Graph, chip_name: str, moe_comm: str | None) -> StageRecord:
    if (device := main_device(graph)).type != "meta":
        vendor.require_ops(device)
    record, chip = StageRecord("npu"), chip_named(chip_name)
    if chip_name == "auto" and vendor.installed_chip() is None:
        record.declined.append(_NO_CHIP)
    fused = _accepted_fused(graph, chip, record)
    unfuse(graph, keep=fused)
    accepted = operands.accepted_ops(graph, record, partial(_refusal, chip=chip))
    rewrite = Rewrite(graph, chip, by_mc2=moe_comm == "mc2")
    for node in sorted([*accepted, *fused]):
        rewrite.replace(node)
    for size in graph.find_nodes(op="call_method"):
        if size.target == "size" and not size.users:  # a shape was taken for one of its sizes
            graph.erase_node(size)
    record.changed.update(["mc2"] * rewrite.exchanges)
    return record


def _refusal(node: Node, chip: Chip) -> str | None:
    if node.target in SAMPLERS and limits.fixed_top_k(node) is None:
        return "the kernel has a limit on top-k, which is not known before the call"
    return limits.refusal(node.target, value_of(node.args), chip)


def _accepted_fused(graph: Graph, chip: Chip, record: StageRecord) -> list[Node]:
    accepted = []
    for node in fused_nodes(graph):
        if reason := limits.fused_refusal(node, Group(str(node.args[-1])), chip):
            reason = f"runs as a matmul and a collective: {reason}"
            record.declined.append(Declined(name_of(node), reason, source_line(node)))
        else:
            accepted.append(node)
            record.changed[name_of(node)] += 1
            _, (_, weight, *_) = matmuls_in(node)[0]
            record.fusions.append(f"{name_of(node)} of {list(weight.shape)}")
    return accepted


def run_sampler(op: Any, arguments: Sequence[Any]) -> torch.Tensor | str:
    """Outside a graph: the result, or why the kernel cannot give it. This waits to read top-k."""
    vendor.require_ops(arguments[0].device)
    reason = limits.refusal(op, arguments, chip_named("auto"))
    return reason or SAMPLERS[op](*arguments, set(arguments[2].tolist()))
