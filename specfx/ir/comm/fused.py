"""The fused matmul + collective ops, taken apart for whoever has no rule or kernel for them."""

from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from specfx.ir import ops
from specfx.ir.comm import collectives
from specfx.ir.editing import insert, replace_results
from specfx.ir.graph import arguments_of, operands_of, value_of

Emit = Callable[..., Node]
MATMULS = ops.linear, ops.gated_mlp


def _linear_reduce_scatter(emit: Emit, x: Node, weight: Node, bias: Any, group: str) -> Any:
    term = emit(ops.linear, x, weight, bias)
    return emit(collectives.reduce_scatter, term, value_of(x).ndim - 1, group)


def _gather_linear(
    emit: Emit, shard: Node, tokens: Any, weights: Any, biases: Any, group: str
) -> Any:
    whole = emit(collectives.gather_tokens, shard, tokens, group)
    return [emit(ops.linear, whole, *operands) for operands in zip(weights, biases, strict=True)]


def _gather_gated_mlp(emit: Emit, shard: Node, tokens: Any, group: str, **mlp: Any) -> Any:
    whole = emit(collectives.gather_tokens, shard, tokens, group)
    return emit(ops.gated_mlp, whole, *mlp.values())


_PARTS: dict[Any, Callable[..., Any]] = {
    collectives.linear_reduce_scatter: _linear_reduce_scatter,
    collectives.gather_linear: _gather_linear,
    collectives.gather_gated_mlp: _gather_gated_mlp,
}


def fused_nodes(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.target in _PARTS]


def matmuls_beside(node: Node) -> list[Node]:
    """The one whose rows a reduce-scatter sums, or all that read the rows of a gather."""
    if node.target is collectives.reduce_scatter:
        product, token_dims = operands_of(node, ("x", "token_dims"))
        is_alone = product.target is ops.linear and len(product.users) == 1
        return [product] if is_alone and token_dims == value_of(product).ndim - 1 else []
    if node.target is not collectives.gather_tokens or value_of(node.args[0]).ndim != 2:
        return []
    users = sorted(node.users)
    read_rows = all(user.target in MATMULS and node not in user.args[1:] for user in users)
    return users if read_rows else []


def matmuls_in(node: Node) -> list[tuple[Any, tuple[Any, ...]]]:
    """Each op that a fused one holds beside its collective, with its fake arguments."""
    found = []

    def note(op: Any, *arguments: Any) -> Any:
        if op in ops.DEFINITIONS:
            found.append((op, arguments))
        return op(*arguments)

    with torch.no_grad():
        _PARTS[node.target](note, **value_of(arguments_of(node)))
    return found


@torch.no_grad()
def unfuse(graph: Graph, keep: Container[Node] = ()) -> None:
    def emit(node: Node, op: Any, *arguments: Any) -> Node:
        part = insert(node, op, *arguments)
        part.meta = node.meta | part.meta
        return part

    for node in [node for node in fused_nodes(graph) if node not in keep]:
        replace_results(node, _PARTS[node.target](partial(emit, node), **arguments_of(node)))
