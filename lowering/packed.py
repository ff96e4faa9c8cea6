"""Which ops may read a packed weight as it is, so that the op that widens it never runs."""

from collections.abc import Callable, Container
from typing import Any

from torch.fx import Graph, Node

from specfx.ir import ops
from specfx.ir.formats import GROUP
from specfx.ir.graph import operands_of, static_int, tensors_among

# The operands that each op's kernel can read packed. It takes all of them so, or none.
READS: dict[Any, tuple[str, ...]] = {
    ops.linear: ("weight",),
    ops.gated_mlp: ("gate_weight", "up_weight"),
    ops.embedding: ("weight",),
    ops.moe_experts: ("gate_up", "down"),
}


def limit_groups(depth: Any, groups: Any) -> str | None:
    """Of a weight with so many scales for each feature."""
    is_whole = static_int(depth) and static_int(groups) and depth % (groups * GROUP) == 0
    return None if is_whole else f"the kernel needs a multiple of {GROUP} inputs for each scale"


def widenings_in(graph: Graph) -> list[Node]:
    return [n for op in ops.WIDENINGS for n in graph.find_nodes(op="call_function", target=op)]


def move_to_users(graph: Graph) -> None:
    """Give each reader a widening of its own, just before it."""
    for widening in widenings_in(graph):
        if all(user.target in READS for user in widening.users):
            for user in list(widening.users):
                with graph.inserting_before(user):
                    user.replace_input_with(widening, graph.node_copy(widening))
            graph.erase_node(widening)


def obstacle(
    widening: Node, readers: Container[Any], refusal_of: Callable[[Node], str | None]
) -> str | None:
    """Why the matrix must be made after all, or None. `refusal_of` judges a node by itself."""
    if len(widening.users) != 1 or (user := next(iter(widening.users))).target not in readers:
        return "an op reads it that takes no such weight"
    weights = operands_of(user, READS[user.target])
    if widening not in weights or any(each.target is not widening.target for each in weights):
        return "the op that reads it also has a weight of another kind"
    if any(len(each.users) > 1 for each in weights):
        return "the op that reads it has another weight, which other ops read too"
    if sum(each in weights for each in tensors_among(user.args)) > len(weights):
        return "it is also an input of the op that reads it"
    return next(filter(None, map(refusal_of, (user, *weights))), None)
