"""The layouts of one graph, as far as they are worked out."""

from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from specfx.ir.comm.groups import Group
from specfx.ir.graph import name_of, source_line, tensors_among
from specfx.ir.layouts import REPLICATED, Layout, TokenSplit
from specfx.passes.layouts.faults import Fault, Problem


@dataclass
class Typing:
    group: Group
    inputs: Sequence[Layout]
    declared: Sequence[str]
    rank_dependent: Set[Node] | None
    layouts: dict[Node, Layout] = field(default_factory=dict)
    overwritten: dict[Node, Layout] = field(default_factory=dict)
    # Values that hold all tokens and then padding: along which dimension, and from which split.
    padded: dict[Node, tuple[int, TokenSplit]] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)

    @property
    def ranks_compared(self) -> bool:
        return self.rank_dependent is not None

    @property
    def summary(self) -> str:
        kinds = Counter(self.layouts[node].kind.name for node in tensors_among(list(self.layouts)))
        return ", ".join(f"{count} {kind.lower()}" for kind, count in kinds.items())

    def depends_on_rank(self, node: Node) -> bool:
        return node in (self.rank_dependent or ())

    def of(self, argument: Any) -> Layout:
        if not isinstance(argument, Node):
            return REPLICATED
        return self.overwritten.get(argument) or self.layouts[argument]

    def of_inputs(self, node: Node) -> list[Layout]:
        return [self.of(source) for source in node.all_input_nodes]

    def fault(
        self, problem: Problem, node: Node, certain: bool = True, unknowns: Set[str] = frozenset()
    ) -> None:
        what = "the result" if node.op == "output" else name_of(node)
        self.faults.append(Fault(problem, what, source_line(node), certain, frozenset(unknowns)))
