"""Describe a graph in terms that ranks can compare."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from specfx.ir.comm import collectives
from specfx.ir.comm.groups import Group
from specfx.ir.graph import (
    arguments_of,
    aten,
    call_stack,
    is_number,
    name_of,
    schema_of,
    size_as_traced,
    source_line,
    static_int,
    value_of,
)
from specfx.passes.locality import is_reshape

_SAME_SHAPE_EVERYWHERE = ("all_reduce", "reduce_scatter")

Line = tuple[str, str | None]  # an op as text, and the source line that it came from
Label = tuple[str, ...]


@dataclass(frozen=True)
class Step:
    """One collective. `size` is None where it may change from call to call, or rank to rank."""

    kind: str
    dtype: str
    size: str | None = field(compare=False)
    source: str | None = field(compare=False)

    def matches(self, other: "Step") -> bool:
        return self == other and (self.size == other.size or None in (self.size, other.size))

    def __str__(self) -> str:
        size = "" if self.size is None else f"{self.size} x "
        return f"{self.kind} of {size}{self.dtype}" + (f" ({self.source})" if self.source else "")


def collective_sequence(graph: Graph, group: Group, same_call: bool = False) -> list[Step]:
    """With `same_call`, all ranks traced one call, so whole shapes can be compared."""
    steps = []
    for node in graph.nodes:
        if (kind := collectives.kind_of(node)) and collectives.group_of(node) == group:
            sent, result = value_of((node.all_input_nodes[0], node))
            size = None
            if (
                same_call
                and kind != "all_to_all"
                and node.target is not collectives.gather_features
            ):
                size = " x ".join(str(size_as_traced(each)) for each in sent.shape)
            elif kind in _SAME_SHAPE_EVERYWHERE and sent.ndim > 1 and result.ndim > 1:
                size = str(static_int(result.shape[-1]) or "") or None
            arguments = arguments_of(node)
            kind += f" from rank {arguments['src']}" if "src" in arguments else ""
            kind += f" ({how})" if (how := arguments.get("reduce_op", "sum")) != "sum" else ""
            dtype = str(sent.dtype).removeprefix("torch.")
            steps.append(Step(kind, dtype, size, source_line(node)))
    return steps


def program_of(nodes: Sequence[Node], input_names: Mapping[Node, str]) -> list[Line]:
    """The nodes in order, each with its constants, and its operands by their place in the list."""
    graph = nodes[0].graph
    joint = {node: index for index, node in enumerate(filter(collectives.kind_of, graph.nodes))}
    listed = [node for node in nodes if not is_number(node) and node.op != "placeholder"]
    names = {node: f"%{index}" for index, node in enumerate(listed)} | dict(input_names)

    def text(node: Node) -> str:
        if node not in joint:
            return call_text(node, names)
        operand = names.get(node.all_input_nodes[0], "") if "gather" in name_of(node) else ""
        return f"collective {joint[node] + 1}({operand})"

    return [(text(node), source_line(node)) for node in listed]


def call_text(node: Node, names: Mapping[Node, str]) -> str:
    """An op with its constant arguments, in which a rank's number may be hidden."""
    if node.op == "get_attr":
        constant = getattr(node.graph.owning_module, str(node.target))
        return f"constant {constant.tolist() if isinstance(constant, torch.Tensor) else ''}"

    def text(argument: Any) -> str:
        if isinstance(argument, list | tuple):
            return f"[{', '.join(map(text, argument))}]"
        if isinstance(argument, Node):
            return str(value_of(argument)) if is_number(argument) else names.get(argument, "_")
        return argument.type if isinstance(argument, torch.device) else str(argument)

    arguments = arguments_of(node).values() if schema_of(node) else node.args
    return f"{name_of(node)}({', '.join(map(text, arguments))})"


def wiring_of(graph: Graph) -> dict[Node, tuple[Label, list[Label]]]:
    """For each op that can change a value: a label that no other has, and its operands' labels."""
    labels: dict[Node, Label] = {}
    seen: Counter[tuple[str, ...]] = Counter()
    wiring = {}
    for node in graph.nodes:
        if node.op == "output" or is_number(node):
            continue
        operands = [labels[source] for source in node.all_input_nodes if source in labels]
        if is_reshape(node) or node.target in (aten.expand.default, aten.clone.default):
            labels.update(zip([node], operands, strict=False))
        elif node.op != "placeholder":
            place = (name_of(node), *call_stack(node))
            seen[place] += 1
            labels[node] = (call_text(node, {}), str(seen[place]), *place)
            wiring[node] = labels[node], operands
    return wiring


def rank_dependent(graph: Graph, by_rank: Sequence[Mapping[Label, list[Label]]]) -> set[Node]:
    """The nodes that some rank lacks, or feeds with other values that all ranks have."""
    common = set.intersection(*map(set, by_rank))
    return {
        node
        for node, (label, operands) in wiring_of(graph).items()
        if label not in common
        or any(o[label] != operands and {*o[label], *operands} <= common for o in by_rank)
    }
