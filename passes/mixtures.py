"""Tell a mixture of experts from a dense model by the ops that it runs, in a graph or eagerly.

A mixture runs grouped matmuls, or else weighs one projection's results by the top k of another's.
A drafter that only picks its next tokens by a top k does neither.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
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


class Classifier:
    """Is shown each op in turn."""

    def __init__(self) -> None:
        self.is_moe = False
        self._matmuls = count()

    def see(self, op: str, operands: Sequence[tuple[Tensor, Descent | None]]) -> Descent | None:
        """The descent of the op's results."""
        known = [descent for _, descent in operands if descent]
        choice = next((descent for descent in known if descent.is_chosen), None)
        others = [d for d in known if not choice or d.matmul != choice.matmul]
        if op in _WEIGHINGS and not all(descent.is_chosen for descent in others):
            self.is_moe |= any(d and d.is_chosen and t.is_floating_point() for t, d in operands)
        self.is_moe |= op in _EXPERTS

        if op in _MATMULS:
            return Descent(next(self._matmuls), any(tensor.ndim == 2 for tensor, _ in operands))
        if op == "embedding" or not known:
            return None
        if op == "topk" and known[0].is_projection:
            return Descent(known[0].matmul, True, is_chosen=True)
        return max(others, key=lambda descent: descent.matmul, default=choice)


def computes_experts(graph: Graph, value: Callable[[Node], Any] = value_of) -> bool:
    classifier, descents = Classifier(), dict[Node, Descent | None]()
    for node in graph.nodes:
        if node.target is operator.getitem:
            descents[node] = descents.get(node.all_input_nodes[0])
        elif node.op in ("call_function", "call_method"):
            values: list[Any] = [(value(n), descents.get(n)) for n in node.all_input_nodes]
            operands = [pair for pair in values if isinstance(pair[0], Tensor)]
            descents[node] = classifier.see(name_of(node), operands)
    return classifier.is_moe
