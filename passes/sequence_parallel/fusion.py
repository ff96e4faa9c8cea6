"""Join each collective with the matmul beside it, so that a lowering can overlap the two."""

from torch.fx import Graph, Node

from specfx.ir import ops
from specfx.ir.comm import collectives
from specfx.ir.editing import insert_typed, replace, replace_together
from specfx.ir.graph import arguments_of, operands_of, value_of


def fuse_with_matmuls(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.target is collectives.reduce_scatter:
            _linear_reduce_scatter(node)
        elif node.target is collectives.gather_tokens:
            _gather_matmuls(node)


def _linear_reduce_scatter(node: Node) -> None:
    product, token_dims, group = operands_of(node, ("x", "token_dims", "group"))
    by_rows = token_dims == value_of(product).ndim - 1
    if product.target is ops.linear and len(product.users) == 1 and by_rows:
        op = collectives.linear_reduce_scatter
        replace(node, insert_typed(node, value_of(node), op, (*product.args, group)))


def _gather_matmuls(gather: Node) -> None:
    shard, tokens, group = gather.args
    users = sorted(gather.users)
    if value_of(shard).ndim != 2 or any(gather in user.args[1:] for user in users) or not users:
        return
    # The fused op runs where the first matmul did, so all weights must be ready by then.
    first = users[0]
    if any(not source < first for user in users for source in user.all_input_nodes):
        return
    if [user.target for user in users] == [ops.gated_mlp]:
        arguments = shard, tokens, *first.args[1:], group
        op = collectives.gather_gated_mlp
        replace(first, insert_typed(first, value_of(first), op, arguments, like=gather))
    elif all(user.target is ops.linear for user in users):
        weights, biases = ([arguments_of(u)[name] for u in users] for name in ("weight", "bias"))
        arguments = shard, tokens, weights, biases, group
        replace_together(users, collectives.gather_linear, arguments, like=gather)
