"""The Triton lowering: each op becomes its twin that launches kernels.

Only `kernels` and what it imports need Triton, so it is imported when first used.
"""

from functools import partial
from importlib.util import find_spec
from itertools import starmap
from types import ModuleType

import torch
from torch.fx import Graph, Node

from specfx.errors import SpecfxError
from specfx.ir.comm import collectives
from specfx.ir.comm.fused import fused_nodes, matmuls_in, unfuse
from specfx.ir.comm.groups import Group
from specfx.ir.graph import main_device, name_of, value_of
from specfx.ir.report import Declined, StageRecord
from specfx.lowering import operands
from specfx.lowering.triton import fusion, symmetric_memory
from specfx.lowering.triton.limits import refusal


class Unavailable(SpecfxError):
    """Triton's kernels cannot run here."""


def load_kernels(device: torch.device) -> ModuleType:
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


def _sums_a_bias(node: Node) -> bool:
    return node.target is collectives.linear_reduce_scatter and node.args[2] is not None


def lower(graph: Graph) -> StageRecord:
    device = main_device(graph)
    kernels, record = load_kernels(device), StageRecord("triton")
    refuse = partial(refusal, device=device.type)
    fused = [n for n in fused_nodes(graph) if not any(starmap(refuse, matmuls_in(n)))]
    unfuse(graph, keep=fused)
    record.changed.update(map(name_of, fused))
    # A bias is summed by a collective of its own.
    record.fusions = [name_of(node) + " with a bias" * _sums_a_bias(node) for node in fused]
    if fused and (group := collectives.group_of(fused[0])) and not group.is_fake:
        record.joint_check = partial(_check_overlap, group, device)
    accepted = fused + operands.accepted_ops(
        graph, record, lambda node: refuse(node.target, value_of(node.args))
    )
    fusion.join_linears(graph, set(accepted), kernels.linears)
    fusion.rotate_while_caching(graph, set(accepted), kernels.rotary_attention)
    for node in graph.find_nodes(op="call_function", target=collectives.split_tokens):
        if not operands.oddity(value_of(node.args[0]), kernels.SPLIT_DTYPES, device.type):
            accepted.append(node)
            record.changed["split_tokens"] += 1
    for node in set(accepted).intersection(graph.nodes):
        node.target = kernels.TWINS.get(node.target, node.target)
    return record
