"""The fused matmul + collective ops, taken apart for whoever has no rule or kernel for them."""

from collections.abc import Callable, Container
from typing import Any, cast

import torch
from torch.fx import Graph, Node

from specfx.ir import ops
from specfx.ir.comm import collectives
from specfx.ir.editing import insert
from specfx.ir.graph import value_of

Emit = Callable[..., Node]


def _linear_reduce_scatter(emit: Emit, x: Node, weight: Node, bias: Any, group: str) -> Any:
    partial = emit(ops.linear, x, weight, bias)
    return emit(collectives.reduce_scatter, partial, value_of(x).ndim - 1, group)


def _gather_linear(emit: Emit, shard: Node, tokens: Any, *rest: Any) -> Any:
    weights, biases, group = rest
    whole = emit(collectives.gather_tokens, shard, tokens, group)
    return [emit(ops.linear, whole, *operands) for operands in zip(weights, biases, strict=True)]


def _gather_gated_mlp(emit: Emit, shard: Node, tokens: Any, *rest: Any) -> Any:
    whole = emit(collectives.gather_tokens, shard, tokens, rest[-1])
    return emit(ops.gated_mlp, whole, *rest[:-1])


_PARTS: dict[Any, Callable[..., Any]] = {
    collectives.linear_reduce_scatter: _linear_reduce_scatter,
    collectives.gather_linear: _gather_linear,
    collectives.gather_gated_mlp: _gather_gated_mlp,
}


def fused_nodes(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.target in _PARTS]


def matmuls_in(node: Node) -> list[tuple[Any, tuple[Any, ...]]]:
    """Each op that a fused one holds beside its collective, with its fake arguments."""
    found = []

    def note(op: Any, *arguments: Any) -> Any:
        if op in ops.DEFINITIONS:
            found.append((op, arguments))
        return op(*arguments)

    with torch.no_grad():
        _PARTS[node.target](note, *value_of(node.args))
    return found


def unfuse(graph: Graph, keep: Container[Node] = ()) -> None:
    for node in [node for node in fused_nodes(graph) if node not in keep]:

        def emit(op: Any, *arguments: Any, node: Node = node) -> Node:
            with torch.no_grad():
                part = insert(node, op, *arguments)
            part.meta = node.meta | part.meta
            return part

        result = _PARTS[node.target](emit, *node.args)
        if isinstance(result, list):
            for item in list(node.users):
                item.replace_all_uses_with(result[cast(int, item.args[1])])
                graph.erase_node(item)
        else:
            node.replace_all_uses_with(result)
        graph.erase_node(node)
