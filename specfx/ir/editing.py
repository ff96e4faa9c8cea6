"""Edits that leave a graph valid, with a fake value and a source line on every new node."""

from collections.abc import Callable, Set
from typing import Any

from torch.fx import Graph, Node

from specfx.ir.graph import aten, value_of
from specfx.ir.stages import credit

_INHERITED = ("stack_trace", "nn_module_stack", "replaces")


def insert(before: Node, op: Callable[..., Any], *arguments: Any, like: Node | None = None) -> Node:
    """Add a call in front of `before`, credited to the source line of `like` (or of `before`)."""
    return insert_typed(before, op(*value_of(arguments)), op, arguments, like=like)


def insert_typed(
    before: Node,
    value: Any,
    op: Callable[..., Any],
    arguments: tuple[Any, ...],
    keywords: dict[str, Any] | None = None,
    like: Node | None = None,
) -> Node:
    """`insert`, for a call whose fake value is already known."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, arguments, keywords)
    origin = (like or before).meta
    node.meta.update({key: origin[key] for key in _INHERITED if key in origin}, val=value)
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
    credit(new, old)
    unused = {old: None}
    while unused:
        node, _ = unused.popitem()
        if node.op == "call_function" and not node.users and not node.is_impure():
            unused.update(dict.fromkeys(node.all_input_nodes))
            new.meta["replaces"] = stack_traces_of(new) | stack_traces_of(node)
            node.graph.erase_node(node)


def stack_traces_of(node: Node) -> frozenset[str]:
    """Of the node itself, and of all that it has replaced."""
    return frozenset({node.meta.get("stack_trace") or "", *(node.meta.get("replaces") or ())})


def erase_unused(graph: Graph, also: Set[Node]) -> None:
    """Erase pure calls whose results nobody uses, and those of `also` even if they are impure."""
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and (node in also or not node.is_impure()):
            graph.erase_node(node)
