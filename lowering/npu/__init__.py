"""The Ascend lowering: each op becomes calls of `torch.ops.npu`, among ATen's."""

from collections.abc import Mapping, Sequence, Set
from types import MappingProxyType
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.fx import Graph, Node

from specfx.errors import Unavailable
from specfx.ir import ops
from specfx.ir.comm.fused import fused_nodes, matmuls_in, unfuse
from specfx.ir.comm.groups import Group
from specfx.ir.graph import main_device, name_of, source_line
from specfx.ir.machines import ASCEND_A2, Machine
from specfx.ir.report import Declined, PassRecord
from specfx.ir.sampling import TopK
from specfx.lowering.base import Kernel, Lowering
from specfx.lowering.npu import exchanges, limits, quantised, vendor
from specfx.lowering.npu.chips import ASSUMED, CHIPS, Chip
from specfx.lowering.npu.kernels import KERNELS, SAMPLERS
from specfx.lowering.npu.rewrite import Rewrite
from specfx.lowering.packed import move_to_users

_NO_CHIP = Declined(
    "asking the chip", f"there is none, so an {ASSUMED.name} is assumed; npu_chip names another"
)


class NpuLowering(Lowering):
    name, title, reads_masks = "npu", "NPU kernels", False
    top_k: ClassVar[TopK] = "fixed"
    readers = MappingProxyType({ops.widen_rows: quantised.READERS})
    holding = "by rows"
    rules_experts = True

    @property
    def chip(self) -> Chip:
        return CHIPS.get(self.npu_chip) or vendor.installed_chip() or ASSUMED

    def kernels(self, device: torch.device) -> Mapping[Any, Kernel]:
        return KERNELS

    def refusal(self, op: Any, arguments: Sequence[Any], device: torch.device) -> str | None:
        operands = limits.as_the_kernel_reads(ops.DEFINITIONS[op].named(arguments))
        return (
            limits.missing_on(self.chip, op, operands)
            or limits.any_empty(arguments)
            or super().refusal(op, [*operands.values()], device)
        )

    def _refusal_of(self, node: Node, device: torch.device) -> str | None:
        if node.target in SAMPLERS and limits.fixed_top_k(node) is None:
            return "the kernel has a limit on top-k, which is not known before the call"
        return super()._refusal_of(node, device)

    def environment(self, device: torch.device) -> object:
        vendor.require_ops(device)
        return self.chip, vendor.installed_chip(), vendor.buffer_bytes()

    @property
    def machine(self) -> Machine:
        return ASCEND_A2

    def expert_methods(
        self, asked: str, layers: Sequence[Node], group: Group, record: PassRecord
    ) -> dict[str, int]:
        device = main_device(layers[0].graph)
        refusals = (self._refusal_of(layer, device) for layer in layers)
        refusal = next(filter(None, refusals), None)
        return exchanges.methods_on(self.chip, asked, layers, group, record, refusal)

    def lower(
        self, graph: Graph, moe_comm: str | None = None, int8_weights: Set[Node] | None = None
    ) -> PassRecord:
        if (device := main_device(graph)).type != "meta":
            vendor.require_ops(device)
        record = PassRecord(self.name)
        if self.npu_chip == "auto" and vendor.installed_chip() is None:
            record.declined.append(_NO_CHIP)
        fused = self._accepted_fused(graph, device, record)
        unfuse(graph, keep=fused)
        move_to_users(graph)
        accepted = self._accepted(graph, device, record)
        unmade = {node for node in accepted if node.target is ops.widen_rows}
        rewrite = Rewrite(graph, self.chip, by_mc2=moe_comm == "mc2")
        for node in sorted({*accepted, *fused} - unmade):
            if weights := unmade.intersection(node.all_input_nodes):
                rewrite.replace_quantised(node, weights)
            else:
                rewrite.replace(node, KERNELS[node.target])
        for size in graph.find_nodes(op="call_method"):
            if size.target == "size" and not size.users:  # a shape was taken for one of its sizes
                graph.erase_node(size)
        record.changed.update(["mc2"] * rewrite.exchanges)
        return record

    def _accepted_fused(self, graph: Graph, device: torch.device, record: PassRecord) -> list[Node]:
        accepted = []
        for node in fused_nodes(graph):
            is_packed = any(each.target in ops.WIDENINGS for each in node.all_input_nodes)
            reason = "its weight is packed" if is_packed else None
            if reason := reason or limits.fused_refusal(node, device, self.chip):
                reason = f"runs as a matmul and a collective: {reason}"
                record.declined.append(Declined(name_of(node), reason, source_line(node)))
            else:
                accepted.append(node)
                record.changed[name_of(node)] += 1
                _, (_, weight, *_) = matmuls_in(node)[0]
                record.fusions.append(f"{name_of(node)} of {list(weight.shape)}")
        return accepted

    def run(self, op: Any, *arguments: Any) -> Tensor:
        """This waits to read top-k."""
        vendor.require_ops(device := arguments[0].device)
        if reason := self.refusal(op, arguments, device):
            raise Unavailable(reason)
        operands = ops.DEFINITIONS[op].named(arguments)
        result: Tensor = SAMPLERS[op](**operands, top_ks=set(operands["top_k"].tolist()))
        return result
