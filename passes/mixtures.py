"""Tell a mixture of experts from a dense model by the ops that it runs.

A mixture runs grouped matmuls, or else weighs one projection's results by the top k of another's.
A drafter that only picks its next tokens by a top k does neither.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from specfx.ir.graph import name_of, value_of

GROUPED_MATMULS = ("_grouped_mm", "transformers::grouped_mm_fallback")

_EXPERTS = (*GROUPED_MATMULS, "_scaled_grouped_mm", "grouped_mm_fallback", "moe_experts")
_MATMULS = ("linear", "mm", "addmm", "gated_mlp", "bmm", "baddbmm", "matmul", "einsum")
_WEIGHINGS = ("mul", "mul_", "imul", *_MATMULS)


@dataclass(frozen=True)
class Descent:
    """The last matmul that a value came through, and whether a top k has chosen from it since."""

    matmul: int
    is_projection: bool  # and not a product of batches, as attention scores are
    is_chosen: bool = False


def computes_experts(graph: Graph, value: Callable[[Node], Any] = value_of) -> bool:
    descents: dict[Node, Descent | None] = {}
    for place, node in enumerate(graph.nodes):
        if node.target is operator.getitem:
            descents[node] = descents.get(node.all_input_nodes[0])
        elif node.op in ("call_function", "call_method"):
            values = ((value(source), descents.get(source)) for source in node.all_input_nodes)
            op, operands = name_of(node), [pair for pair in values if isinstance(pair[0], Tensor)]
            known = [descent for _, descent in operands if descent]
            choice = next((descent for descent in known if descent.is_chosen), None)
            others = [d for d in known if not choice or d.matmul != choice.matmul]
            weighs = op in _WEIGHINGS and not all(descent.is_chosen for descent in others)
            has_scores = any(d and d.is_chosen and t.is_floating_point() for t, d in operands)
            if op in _EXPERTS or (weighs and has_scores):
                return True
            if op in _MATMULS:
                descents[node] = Descent(place, any(tensor.ndim == 2 for tensor, _ in operands))
            elif op == "topk" and known and known[0].is_projection:
                descents[node] = Descent(known[0].matmul, True, is_chosen=True)
            elif op != "embedding":
                descents[node] = max(others, key=lambda descent: descent.matmul, default=choice)
    return False
