"""What keeps a lowered graph from being replayed: anything that needs the host in each call."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from specfx.ir import collectives, ops
from specfx.ir.graph import aten, name_of, schema_of, source_line, tensors_among, value_of
from specfx.ir.report import Declined

_WAITING = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)
_WAITING_REFERENCES = (ops.cached_attention, ops.block_attention, ops.moe_experts)
_INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)


def _is_off_the_gpu(node: Node) -> bool:
    value = value_of(node)
    return isinstance(value, Tensor) and not value.is_cuda and bool(node.users)


def _waits(node: Node) -> bool:
    if node.target in _INDEXING:  # only for a mask
        return any(
            value_of(i).dtype in (torch.bool, torch.uint8) for i in tensors_among(node.args[1])
        )
    tags = getattr(node.target, "tags", ())
    return node.target in _WAITING_REFERENCES or any(tag in tags for tag in _WAITING)


def _is_foreign(node: Node) -> bool:
    namespace = getattr(node.target, "namespace", None)
    return namespace not in (None, "aten", "prims", "specfx")


def _base(node: Node) -> Node:
    source: Any = node.args[0] if node.target is operator.getitem else node
    is_view = schema_of(source) is not None and source.target.is_view
    return _base(source.all_input_nodes[0]) if is_view else node


def _shares_memory(node: Node) -> bool:
    """A replay works on copies of the inputs, and returns a copy of each result."""
    if node.op == "output":
        bases = [_base(result) for result in tensors_among(node.args)]
        return len(set(bases)) < len(bases) or any(base.op == "placeholder" for base in bases)
    return node.target is aten.as_strided.default and _base(node).op == "placeholder"


OBSTACLES: dict[str, Callable[[Node], bool]] = {
    "{} is not on the GPU": _is_off_the_gpu,
    "{} is a collective": lambda node: collectives.kind_of(node) is not None,
    "{} waits for the device": _waits,
    "{} may do work on the host": _is_foreign,
    "{} shares memory with an input or another result": _shares_memory,
}


def obstacle_to_replay(graph: Graph) -> Declined | None:
    for reason, applies in OBSTACLES.items():
        if node := next(filter(applies, graph.nodes), None):
            names = {"placeholder": "an input", "get_attr": "a constant", "output": "a result"}
            subject = names.get(node.op) or name_of(node)
            return Declined("CUDA graphs", reason.format(subject), source_line(node))
    return None
