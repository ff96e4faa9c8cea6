"""The Triton lowering: each op becomes its twin that launches kernels.

Only `kernels` and what it imports need Triton, so it is imported when first used.
"""

from collections.abc import Mapping, Set
from functools import partial
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from specfx.errors import Unavailable
from specfx.ir.comm import collectives
from specfx.ir.comm.fused import fused_nodes, matmuls_in, unfuse
from specfx.ir.comm.groups import Group
from specfx.ir.graph import arguments_of, main_device, name_of, value_of
from specfx.ir.machines import H100, Machine
from specfx.ir.ops.definition import why_unreadable
from specfx.ir.report import Declined, PassRecord
from specfx.lowering.base import Kernel, Lowering
from specfx.lowering.packed import move_to_users
from specfx.lowering.triton import flash, fusion, inductor, packed, symmetric_memory


class TritonLowering(Lowering):
    name, title, reads_masks = "triton", "Triton kernels", False

    def kernels(self, device: torch.device) -> Mapping[Any, Kernel]:
        table: Mapping[Any, Kernel] = _load(device).KERNELS
        return table

    def environment(self, device: torch.device) -> object:
        _load(device)  # which defines the ops that a stored graph names
        return device.type == "cuda" and torch.cuda.get_device_name(device)

    @property
    def machine(self) -> Machine:
        return H100

    def takes_in(self, graph: Graph) -> Set[Node]:
        return inductor.fusable(graph, main_device(graph))

    def lower(
        self, graph: Graph, moe_comm: str | None = None, int8_weights: Set[Node] | None = None
    ) -> PassRecord:
        device = main_device(graph)
        kernels, record = _load(device), PassRecord(self.name)
        fused = [
            node
            for node in fused_nodes(graph)
            if not any(self.refusal(*matmul, device) for matmul in matmuls_in(node))
        ]
        unfuse(graph, keep=fused)
        record.changed.update(map(name_of, fused))
        record.fusions = [*map(_describe_fused, fused)]
        if fused and (group := collectives.group_of(fused[0])) and not group.is_fake:
            record.joint_check = partial(_check_overlap, group, device)
        move_to_users(graph)
        accepted = {*fused, *self._accepted(graph, device, record)}
        unmade = packed.read_in_place(
            graph, accepted, partial(self._refusal_of, device=device), record
        )
        fusion.join_linears(graph, accepted, kernels.linears)
        packed.pass_bytes(graph, unmade, kernels.ON_PACKED)
        prompts = fusion.find_prompts(graph, accepted) if flash.is_available(device) else {}
        fusion.rotate_while_caching(graph, accepted, kernels.rotary_attention)
        for node in graph.find_nodes(op="call_function", target=collectives.split_tokens):
            if not why_unreadable(value_of(node.args[0]), kernels.SPLIT_DTYPES, device.type):
                accepted.add(node)
                record.changed["split_tokens"] += 1
        for node in accepted.intersection(graph.nodes):
            if node.target in kernels.KERNELS:  # the others are on their kernels already
                node.target = kernels.KERNELS[node.target].emit
        for node, pieces in prompts.items():
            node.update_kwarg("prompts", pieces)
        inductor.fuse(graph, device)
        return record

    def run(self, op: Any, *arguments: Any) -> Tensor:
        result: Tensor = self.kernels(arguments[0].device)[op].emit(*arguments)
        return result


def _load(device: torch.device) -> ModuleType:
    if find_spec("triton") is None:
        raise Unavailable("the triton package is not installed")
    from specfx.lowering.triton import kernels, launching

    if device.type == "meta" or (launching.IS_INTERPRETED and device.type == "cpu"):
        return kernels
    if device.type != "cuda":
        raise Unavailable(f"they need a GPU, or TRITON_INTERPRET=1 on a CPU; this is {device.type}")
    if not torch.version.hip and torch.cuda.get_device_capability(device) < (8, 0):
        raise Unavailable("they need a GPU of compute capability 8.0 or later")
    return kernels


def _check_overlap(group: Group, device: torch.device) -> Declined | None:
    if reason := symmetric_memory.obstacle(group, device):
        return Declined("symmetric memory", f"{reason}, so no matmul overlaps its collective")
    return None


def _describe_fused(node: Node) -> str:
    """A bias is summed by a collective of its own, which every rank must run."""
    has_bias = arguments_of(node).get("bias") is not None
    return f"{name_of(node)} with a bias" if has_bias else name_of(node)
