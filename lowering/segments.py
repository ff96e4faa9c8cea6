"""Cut a graph into segments: runs of kernel ops, with the views between them."""

import operator
from collections.abc import Callable
from itertools import filterfalse
from typing import Any

from torch.fx import Graph, Node

from specfx.ir.comm import collectives
from specfx.ir.graph import (
    inputs_of,
    is_number,
    is_plain_view,
    mutates,
    schema_of,
    sources_of,
    subgraph,
    value_of,
)

Members = dict[Node, bool]  # in graph order: whether each is a kernel's result, or a view of one


def fuse_segments(
    graph: Graph, kernels: set[Node], build: Callable[[Graph], Any], least: int = 0
) -> None:
    """Replace each segment with `build(segment)(tensors, numbers)`, where the segment ended.

    One with fewer kernels than the `least` stays as it is.
    """
    # Values that cross a boundary must be tensors, so a tuple is taken apart where it is made.
    for item in graph.find_nodes(op="call_function", target=operator.getitem):
        if is_plain_view(item) or _is_result(item, kernels):
            item.all_input_nodes[0].append(item)

    members: Members = {}
    mutating = False
    for node in list(graph.nodes):
        if node in kernels or is_plain_view(node) or _is_result(node, kernels):
            members[node] = not is_plain_view(node) or members.get(node.all_input_nodes[0], False)
            mutating |= mutates(node)
        elif members and not _can_run_first(node, members, mutating):
            if len(kernels.intersection(members)) >= least:
                _fuse(graph, members, node, build)
            members, mutating = {}, False


def _is_result(node: Node, kernels: set[Node]) -> bool:
    return node.target is operator.getitem and node.args[0] in kernels


def _can_run_first(node: Node, members: Members, mutating: bool) -> bool:
    """Whether `node`, met in the middle of a segment, may run before all of it."""
    if node.op == "output" or any(map(members.get, node.all_input_nodes)):
        return False
    if collectives.kind_of(node):  # it could pass one of the segment's own
        return False
    if all(map(is_number, node.all_input_nodes)):
        return True
    return not mutating and schema_of(node) is not None and not node.is_impure()


def _fuse(graph: Graph, members: Members, end: Node, build: Callable[[Graph], Any]) -> None:
    # Views cost nothing to repeat, so each side of the boundary gets the ones that it uses.
    inside, outside = set(), set()
    for node in reversed(members):
        if not is_plain_view(node) or any(user in inside for user in node.users):
            inside.add(node)
        escapes = any(user not in members for user in node.users)
        if escapes or any(user in outside and is_plain_view(user) for user in node.users):
            outside.add(node)
    results = [node for node in members if node in outside and not is_plain_view(node)]

    if inside:
        nodes = [node for node in members if node in inside]
        sources = sources_of(nodes)
        tensors, numbers = [*filterfalse(is_number, sources)], [*filter(is_number, sources)]
        segment = subgraph([*tensors, *numbers], nodes, results)
        for given, source in zip(inputs_of(segment), [*tensors, *numbers], strict=True):
            given.meta["val"] = value_of(source)
        with graph.inserting_before(end):
            call = graph.call_function(build(segment), (tensors, numbers))
            for index, result in enumerate(results):
                item = graph.call_function(operator.getitem, (call, index))
                item.meta = result.meta
                result.replace_all_uses_with(item)
    for node, is_computed in members.items():
        if is_computed and node in outside and is_plain_view(node):
            end.prepend(node)
    for node in reversed(members):
        if not (node in outside and is_plain_view(node)):
            graph.erase_node(node)
