"""Join each collective with the matmul beside it, so that a lowering can overlap the two."""

from torch.fx import Graph, Node

from specfx.ir import ops
from specfx.ir.comm import collectives
from specfx.ir.comm.fused import matmuls_beside
from specfx.ir.editing import insert_typed, replace, replace_together
from specfx.ir.graph import arguments_of, value_of


def fuse_with_matmuls(graph: Graph) -> None:
    for node in list(graph.nodes):
        if not (matmuls := matmuls_beside(node)):
            continue
        if node.target is collectives.reduce_scatter:
            arguments = *matmuls[0].args, arguments_of(node)["group"]
            op = collectives.linear_reduce_scatter
            replace(node, insert_typed(node, value_of(node), op, arguments))
        else:
            _gather_matmuls(node, matmuls)


def _gather_matmuls(gather: Node, users: list[Node]) -> None:
    shard, tokens, group = gather.args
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
