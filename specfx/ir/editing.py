"""Edits that leave a graph valid, with a fake value and a source line on every new node."""

import operator
from collections.abc import Callable, Sequence, Set
from typing import Any

from torch.fx import Graph, Node

from specfx.ir.graph import aten, value_of
from specfx.ir.shapes import row_order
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


def insert_in_order(before: Node, op: Callable[..., Any], *arguments: Any) -> Node | None:
    """Add a row-by-row op whose result lies in memory as that of `before` does, if one can.

    specfx ops return contiguous tensors. Running one on permuted operands keeps eager's strides,
    on which later views and the caller may rely.
    """
    if (order := row_order(before)) is None:
        return None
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
        # Attention counts as random, for the dropout that a rule has found to be off.
        if node.op == "call_function" and not (node.users or node.is_impure(impure_random=False)):
            unused.update(dict.fromkeys(node.all_input_nodes))
            new.meta["replaces"] = stack_traces_of(new) | stack_traces_of(node)
            node.graph.erase_node(node)


def replace_together(
    nodes: Sequence[Node], op: Any, arguments: tuple[Any, ...], like: Node | None = None
) -> None:
    """With one call that gives all their values, where the first of them stood."""
    call = insert_typed(nodes[0], list(value_of(nodes)), op, arguments, like=like)
    items = [insert(nodes[0], operator.getitem, call, at, like=n) for at, n in enumerate(nodes)]
    for node, item in zip(nodes, items, strict=True):
        replace(node, item)


def replace_results(old: Any, new: Any, hand_over: Callable[[Node, Node], None] = credit) -> None:
    """Erase one call and nothing before it. If it has several results, `new` has one for each."""
    if isinstance(new, list | tuple):
        for item in list(old.users):
            replace_results(item, new[item.args[1]], hand_over)
    else:
        old.replace_all_uses_with(new)
        if new is not None:
            hand_over(new, old)
    old.graph.erase_node(old)


def stack_traces_of(node: Node) -> frozenset[str]:
    """Of the node itself, and of all that it has replaced."""
    return frozenset({node.meta.get("stack_trace") or "", *(node.meta.get("replaces") or ())})


def erase_unused(graph: Graph, also: Set[Node]) -> None:
    """Erase pure calls whose results nobody uses, and those of `also` even if they are impure."""
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and (node in also or not node.is_impure()):
            graph.erase_node(node)
