"""Join ops whose kernels are so short that a launch of their own would count."""

from collections import defaultdict
from collections.abc import Set
from typing import Any

from torch.fx import Graph, Node

from specfx.ir import ops
from specfx.ir.editing import insert_typed, replace_together
from specfx.ir.graph import (
    arguments_of,
    aten,
    is_plain_view,
    is_row_major,
    mutates,
    operands_of,
    tensors_among,
    value_of,
)
from specfx.ir.shapes import same_shape, same_size
from specfx.lowering.triton import flash

_MOST_JOINED = 4  # each adds a copy of the kernel's loop
_ROTATED = ("x", "cos", "sin")


def join_linears(graph: Graph, accepted: Set[Node], linears: Any) -> None:
    """Layers that read one input, such as query, key and value, run where the first of them did."""
    siblings: defaultdict[tuple[Any, int], list[Node]] = defaultdict(list)
    writes = 0
    for node in graph.nodes:
        writes += mutates(node)
        if node.target is ops.linear and node in accepted:
            group = siblings[arguments_of(node)["x"], writes]
            if not group or all(each < group[0] for each in tensors_among(node.args)):
                group.append(node)
    for group in (group[:_MOST_JOINED] for group in siblings.values() if len(group) > 1):
        inputs, weights, biases = zip(*(node.args for node in group), strict=True)
        replace_together(group, linears, (inputs[0], list(weights), list(biases)))


def find_prompts(graph: Graph, accepted: Set[Node]) -> dict[Node, Node]:
    """For each attention op that flash attention could serve, the node that lists its prompts."""
    found = dict[Node, Node]()
    for node in graph.find_nodes(op="call_function", target=ops.cached_attention):
        operands = arguments_of(node)
        if node in accepted and flash.takes(**value_of(operands)):
            places = operands["starts"], operands["positions"]
            known = (each for each in found.values() if all(map(_is_same_view, each.args, places)))
            found[node] = next(known, None) or insert_typed(node, [], flash.prompts_in, places)
    return found


def rotate_while_caching(graph: Graph, accepted: Set[Node], rotary_attention: Any) -> None:
    """The RoPE of a query and its key moves into the kernel that writes the cache."""
    for node in graph.find_nodes(op="call_function", target=ops.cached_attention):
        paths = [_path_to_rope(operand, node) for operand in operands_of(node, ("query", "key"))]
        if node not in accepted or not all(path and path[-1] in accepted for path in paths):
            continue
        (query, *angles), (key, *theirs) = (operands_of(path[-1], _ROTATED) for path in paths)
        if not all(map(_is_same_view, angles, theirs)):
            continue
        with graph.inserting_before(node):
            own = [graph.call_function(aten.select.int, (x, 0, 0)) for x in (query, key, *angles)]
        operands = arguments_of(node) | dict(zip(("query", "key", "cos", "sin"), own, strict=True))
        node.target, node.args = rotary_attention, tuple(operands.values())
        for path in paths:
            for step in path:
                graph.erase_node(step)


def _path_to_rope(operand: Node, attention: Node) -> list[Node]:
    """The views that make `operand` of `rope(...)[0]`, then that rope, if they serve it alone."""
    path = [operand]
    while is_plain_view(path[-1]) and len(path[-1].users) == 1:
        path.append(path[-1].all_input_nodes[0])
    rope = path[-1]
    if rope.target is not ops.rope or len(rope.users) > 1 or attention.args.count(operand) > 1:
        return []
    between = rope
    while (between := between.next) is not attention:
        if mutates(between):
            return []
    # A contiguous view of all of a contiguous tensor can only be its reshape.
    value, (x, *angles) = value_of(operand), value_of(operands_of(rope, _ROTATED))
    fits = x.ndim == 4 and same_shape(value_of(rope).shape, (1, *value.shape))
    is_shared = all(each.ndim == 4 and same_size(each.shape[2], 1) for each in angles)
    return path if fits and is_shared and is_row_major(value) else []


def _is_same_view(left: Any, right: Any) -> bool:
    while left is not right:
        is_alike = (left.target, left.args[1:]) == (right.target, right.args[1:])
        if not (is_alike and is_plain_view(left)):
            return False
        left, right = left.all_input_nodes[0], right.all_input_nodes[0]
    return True
