"""Edits that leave a graph valid, with a fake value and a source line on every new node."""

from collections.abc import Callable
from typing import Any

from torch.fx import Node

from specfx.ir.graph import aten, value_of


def insert(before: Node, op: Callable[..., Any], *arguments: Any, like: Node | None = None) -> Node:
    """Add a call in front of `before`, credited to the source line of `like` (or of `before`)."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, arguments)
    node.meta["stack_trace"] = (like or before).meta.get("stack_trace")
    node.meta["val"] = op(*value_of(arguments))
    return node


def insert_in_order(
    before: Node, order: list[int], op: Callable[..., Any], *arguments: Any
) -> Node:
    """Add a row-by-row op whose result lies in memory as `order` says.

    specfx ops return contiguous tensors. Running one on permuted operands keeps eager's strides,
    on which later views and the caller may rely.
    """
    if order == sorted(order):
        return insert(before, op, *arguments)

    def permuted(argument: Any) -> Any:
        if not isinstance(argument, Node) or value_of(argument).ndim == 1:
            return argument
        while value_of(argument).ndim < len(order):
            argument = insert(before, aten.unsqueeze.default, argument, 0)
        return insert(before, aten.permute.default, argument, order)

    result = insert(before, op, *map(permuted, arguments))
    return insert(before, aten.permute.default, result, [order.index(d) for d in sorted(order)])


def replace(old: Node, new: Node) -> None:
    """Use `new` in place of `old`, and erase whatever only `old` needed."""
    old.replace_all_uses_with(new)
    unused = {old: None}
    while unused:
        node, _ = unused.popitem()
        if node.op == "call_function" and not node.users and not node.is_impure():
            unused.update(dict.fromkeys(node.all_input_nodes))
            node.graph.erase_node(node)
