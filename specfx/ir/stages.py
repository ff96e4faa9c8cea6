"""A graph as it stood after each pass, kept only while somebody wants to see it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Graph, Node

from specfx.ir.comm.groups import Group
from specfx.ir.graph import copy_of
from specfx.ir.layouts import Layout
from specfx.ir.report import Report

# In a node's meta: the node of the stage before that has the same value, or all its tokens.
STANDS_FOR = "specfx_stands_for"

Layouts = Mapping[Node, Layout]


def credit(new: Node, old: Node) -> None:
    if STANDS_FOR in old.meta:
        new.meta.setdefault(STANDS_FOR, old.meta[STANDS_FOR])


@dataclass(frozen=True, eq=False)
class Stage:
    """`graph` is None for a pass that did not run, or that only checks."""

    name: str
    summary: str
    variant: str | None = None
    graph: Graph | None = None
    follows: "Stage | None" = None
    layouts: Layouts = field(default_factory=dict)
    function: Callable[..., Any] | None = None  # of a lowered graph: what its calls run

    @property
    def title(self) -> str:
        return f"{self.name}.{self.variant}" if self.variant else self.name


@dataclass
class Stages:
    is_wanted: bool = False
    kept: list[Stage] = field(default_factory=list)
    input_names: Sequence[str] = ()

    def note(self, name: str, summary: str) -> None:
        self.kept.append(Stage(name, summary))

    def keep(
        self,
        name: str,
        graph: Graph,
        summary: str,
        variant: str | None = None,
        typed_by: Callable[[Graph], Layouts] = lambda _: {},
        function: Callable[..., Any] | None = None,
    ) -> None:
        """Copy the graph, and mark its nodes so that the next stage can be traced to this one."""
        if not self.is_wanted:
            return
        twins: dict[Node, Node] = {}
        copy = copy_of(graph, twins)
        marks = (node.meta[STANDS_FOR].graph for node in twins if STANDS_FOR in node.meta)
        earlier = next(marks, copy)
        follows = next((stage for stage in self.kept if stage.graph is earlier), None)
        self.kept.append(Stage(name, summary, variant, copy, follows, typed_by(copy), function))
        for node, twin in twins.items():
            node.meta[STANDS_FOR] = twin


@dataclass(frozen=True)
class Compilation:
    report: Report
    stages: Stages
    group: Group | None
    npu_chip: str


Observer = Callable[[Compilation], None]
