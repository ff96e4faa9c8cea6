"""Give every value a layout, and note each use of a value that its layout does not allow."""

import operator
from collections.abc import Mapping, Sequence, Set
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch.fx import Graph, Node

from specfx.ir import ops
from specfx.ir.comm import collectives
from specfx.ir.comm.fused import unfuse
from specfx.ir.comm.groups import Group
from specfx.ir.graph import (
    aten,
    copy_of,
    inputs_of,
    is_number,
    is_uninitialised,
    name_of,
    schema_of,
    state_of,
    value_of,
    written_by,
)
from specfx.ir.layouts import REPLICATED, UNKNOWN, Kind, Layout, expression_of, join, undeclared
from specfx.passes.layouts import across_ranks, padding, partials, shards
from specfx.passes.layouts.faults import Problem
from specfx.passes.layouts.state import Typing
from specfx.passes.locality import DECLARED, is_uniform

__all__ = ["Typing", "infer_layouts", "infer_unfused", "layouts_with_fused_ops", "main_group"]

_KEEP_LAYOUT = (operator.getitem, collectives.wait)


def main_group(graph: Graph) -> Group | None:
    """The group that layouts are relative to: the largest, and then the one that sums most."""
    used = [group for node in graph.nodes if (group := collectives.group_of(node))]
    sums = [collectives.group_of(node) for node in graph.nodes if collectives.is_sum(node)]
    return max(dict.fromkeys(used), key=lambda g: (g.size, sums.count(g)), default=None)


def infer_layouts(
    graph: Graph,
    inputs: Sequence[Layout],
    group: Group,
    declared: Sequence[str] = (),
    rank_dependent: Set[Node] | None = None,
) -> Typing:
    """`declared` are globs for other libraries' ops that treat equal arguments alike everywhere.

    One rank's graph does not show which constants came from its rank. Where the ranks have
    compared graphs, `rank_dependent` holds the nodes that differ.
    """
    typing = Typing(group, inputs, declared, rank_dependent)
    typing.layouts.update(zip(inputs_of(graph), inputs, strict=True))
    agreed = _agreed_sizes(graph, typing.layouts, group)
    for node in graph.nodes:
        if node.op == "output":
            padding.follow(node, typing)
        elif is_number(node):
            typing.layouts[node] = _number(node, typing, agreed)
        elif node.op != "placeholder":
            typing.layouts[node] = _tensor(node, typing)
            padding.follow(node, typing)
            _note_writes(node, typing)
    return typing


def infer_unfused(variant: Graph, model: Typing) -> tuple[Graph, Typing]:
    """A fused op has no rule of its own, so the layouts are those of a copy without any."""
    twins: dict[Node, Node] = {}
    apart = copy_of(variant, twins)
    for node, twin in twins.items():
        twin.meta["part_of"] = node
    unfuse(apart)
    return apart, infer_layouts(apart, model.inputs, model.group, model.declared)


def layouts_with_fused_ops(graph: Graph, model: Typing) -> dict[Node, Layout]:
    """A fused op has the layout of its last part."""
    _, typing = infer_unfused(graph, model)
    layouts = {part.meta["part_of"]: layout for part, layout in typing.layouts.items()}
    for item in graph.find_nodes(op="call_function", target=operator.getitem):
        layouts.setdefault(item, layouts[item.args[0]])
    return layouts


def _symbols(value: Any) -> set[Any]:
    sizes = value.shape if isinstance(value, torch.Tensor) else [value]
    symbolic = (size for size in sizes if isinstance(size, torch.SymInt))
    return {symbol for size in symbolic for symbol in expression_of(size).free_symbols}


def _agreed_sizes(graph: Graph, inputs: Mapping[Node, Layout], group: Group) -> set[Any]:
    """Replicated inputs have one shape on all ranks, and so have most collectives' results."""
    alike = [node for node, layout in inputs.items() if layout == REPLICATED]
    joint = (node for node in graph.nodes if collectives.group_of(node) == group)
    alike += (node for node in joint if collectives.kind_of(node) != "all_to_all")
    return set().union(*(_symbols(value_of(node)) for node in alike))


def _number(node: Node, typing: Typing, agreed: set[Any]) -> Layout:
    value = value_of(node)
    if isinstance(value, torch.SymInt) and _symbols(value) <= agreed:
        return REPLICATED
    return typing.layouts.get(node) or join(typing.of_inputs(node))


def _tensor(node: Node, typing: Typing) -> Layout:
    if group := collectives.group_of(node):
        return across_ranks.layout_of(node, typing) if group == typing.group else UNKNOWN
    kinds = {layout.kind for layout in typing.of_inputs(node)}
    if typing.depends_on_rank(node) and kinds <= {Kind.REPLICATED}:
        return shards.chosen_by_rank(node, typing)
    if node.target in _KEEP_LAYOUT:
        return typing.of(node.args[0])
    if is_uniform(node):
        return REPLICATED
    if is_uninitialised(node):
        return UNKNOWN
    if Kind.TOKENS in kinds:
        return shards.layout_of(node, typing)
    if layout := partials.layout_of(node, typing):
        return layout
    if node.target is aten.copy.default:
        return typing.of(node.args[1])
    return join([*_of_sources(node, typing), _of_the_op_itself(node, typing.declared)])


def _of_sources(node: Node, typing: Typing) -> list[Layout]:
    """An op's state needs no declaration: it is as equal on the ranks as the operands are."""
    layouts, state = {each: typing.of(each) for each in node.all_input_nodes}, state_of(node)
    return [own for at, own in layouts.items() if at not in state or own.kind is not Kind.UNKNOWN]


def _of_the_op_itself(node: Node, declared: Sequence[str]) -> Layout:
    """Whether equal arguments give equal results."""
    op: Any = node.target
    if node.op == "get_attr" or op in ops.DEFINITIONS or DECLARED in node.meta:
        return REPLICATED
    if getattr(op, "namespace", None) in ("aten", "prims"):
        return UNKNOWN if torch.Tag.nondeterministic_seeded in op.tags else REPLICATED
    if schema_of(node) is None:
        return UNKNOWN
    # Another library's op may read its rank, or weights of its own.
    name = name_of(node)
    return REPLICATED if any(fnmatchcase(name, glob) for glob in declared) else undeclared(name)


def _note_writes(node: Node, typing: Typing) -> None:
    for target in written_by(node):
        written = join(_of_sources(node, typing))
        if typing.of(target) == REPLICATED and written.kind is Kind.VARYING:
            typing.fault(Problem.OVERWRITES_INPUT, node, certain=False)
        typing.overwritten[target] = written
