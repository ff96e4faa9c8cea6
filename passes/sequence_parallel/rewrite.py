"""Move regions onto shards, one node at a time.

Each node is replaced by a gather of its sharded twin, so the graph is valid after every edit. A
later member looks through that gather, and those that nobody needs are erased at the end.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from specfx.ir import ops
from specfx.ir.comm import collectives
from specfx.ir.comm.groups import Group
from specfx.ir.comm.transport import rows_per_rank
from specfx.ir.editing import erase_unused, insert, insert_typed
from specfx.ir.graph import aten, is_plain_view, schema_of, value_of
from specfx.ir.shapes import first_result, from_the_end, is_contiguous, memory_order, same_shape
from specfx.ir.stages import credit
from specfx.passes.locality import DECLARED, is_reshape
from specfx.passes.sequence_parallel.regions import (
    Member,
    Regions,
    is_alike_for_all_tokens,
    reads_a_size,
    sharded_locality,
    token_shape,
)
from specfx.passes.sequence_parallel.sizes import Sizes


def rewrite(graph: Graph, regions: Regions, group: Group) -> None:
    rewriter = _Rewriter(group, Sizes(graph))
    for node, member in regions.items():
        rewriter.move(node, member)
    # FX never erases a wait or a collective, which could be the last word on a buffer.
    erase_unused(graph, also=set(regions))


class _Rewriter:
    def __init__(self, group: Group, sizes: Sizes) -> None:
        self._group, self._sizes = group, sizes
        self._shards: dict[Node, Node] = {}  # by the whole value, as the graph now spells it
        self._originals: dict[Node, Node] = {}
        self._splits: dict[tuple[Node, Any, str], Node] = {}

    def move(self, node: Node, member: Member) -> None:
        shard = self._shards[node] = self._twin(node, member)
        credit(shard, node)
        for user in [user for user in node.users if reads_a_size(user)]:
            _replace_number(user, self._sizes(value_of(user)))
        # A view stays a view, now of a gathered value. Tuples are gathered part by part.
        is_awaited = node.target is collectives.functional.all_reduce.default
        if isinstance(value_of(node), torch.Tensor) and not is_plain_view(node) and not is_awaited:
            whole = self._gather(node, shard, member)
            node.replace_all_uses_with(whole)
            credit(whole, node)
            self._originals[whole] = node

    def _twin(self, node: Node, member: Member) -> Node:
        if not member.sources:
            arguments = node.args[0], member.token_dims, self._group.name
            return self._insert(node, member, collectives.reduce_scatter, arguments)
        source = self._shards[member.sources[0]]
        if node.target is collectives.wait:
            return source
        if node.target is operator.getitem:
            return insert(node, operator.getitem, source, node.args[1])
        if is_reshape(node):
            return self._with_features(node, source, value_of(node).shape[member.token_dims :])
        return self._local_op(node, member)

    def _local_op(self, node: Node, member: Member) -> Node:
        locality = sharded_locality(node)
        assert locality is not None
        features = locality.ndim - member.token_dims
        operands = {each: self._operand(node, member, each, features) for each in locality.operands}
        if node.target is aten.copy.default:
            source, result = operands[locality.operands[0]], value_of(node)
            wanted = result.shape[member.token_dims :]
            source = self._with_features(node, source, wanted, aten.expand.default)
            keywords = {"dtype": result.dtype}
            return self._insert(node, member, aten._to_copy.default, (source,), keywords)

        names = [formal.name for formal in schema_of(node).arguments]
        given: Any = dict(zip(names, node.args, strict=False)) | node.kwargs
        given = dict(map_arg(given, lambda source: operands.get(source, source)))
        if "dim" in given:
            ndim = locality.ndim + (node.target is aten.stack.default)
            given["dim"] = from_the_end(given["dim"], ndim)
        if node.target is aten.constant_pad_nd.default:
            given["pad"] = given["pad"][: 2 * features]
        arguments = tuple(given[name] for name in names[: len(node.args)])
        keywords = {name: given[name] for name in node.kwargs if name != "memory_format"}
        twin = self._insert(node, member, node.target, arguments, keywords)
        if DECLARED in node.meta:
            twin.meta[DECLARED] = node.meta[DECLARED]
        return twin

    def _operand(self, node: Node, member: Member, operand: Node, features: int) -> Node:
        shape = value_of(operand).shape
        own_features = shape[len(token_shape(operand, features)) :]
        if (original := self._originals.get(operand, operand)) in member.sources:
            return self._with_features(node, self._shards[original], own_features)
        # cat and its like do not broadcast, even over a single token.
        is_strict = node.target in ops.DEFINITIONS or DECLARED in node.meta
        broadcasts = not isinstance(node.args[0], list | tuple) and not is_strict
        if broadcasts and is_alike_for_all_tokens(operand, features):
            if len(shape) <= features + 1:
                return operand
            return self._reshaped(node, aten.reshape.default, operand, (1, *own_features))

        tokens = first_result(node).shape[: member.token_dims]
        key = operand, features, str(tokens)
        if key not in self._splits:
            ones = [1] * (features - len(own_features))
            if not same_shape(shape, wanted := (*tokens, *ones, *own_features)):
                operand = self._reshaped(node, aten.expand.default, operand, wanted)
            rows = rows_per_rank(member.count, self._group.size)
            value = value_of(operand).new_empty((rows, *ones, *own_features))
            arguments = operand, member.token_dims, self._group.name
            self._splits[key] = insert_typed(node, value, collectives.split_tokens, arguments)
        return self._splits[key]

    def _with_features(self, before: Node, shard: Node, features: Any, op: Any = None) -> Node:
        rows, *own = value_of(shard).shape
        if same_shape(own, features):
            return shard
        op = op or (aten.view.default if is_contiguous(shard) else aten.reshape.default)
        return self._reshaped(before, op, shard, (rows, *features))

    def _reshaped(self, before: Node, op: Any, x: Node, shape: Any) -> Node:
        sizes = [self._sizes(size) for size in shape]
        if op is aten.expand.default:
            return insert(before, op, x, sizes)
        return insert_typed(before, value_of(x).new_empty(shape), op, (x, sizes))

    def _insert(
        self, node: Node, member: Member, op: Any, arguments: Any, keywords: Any = None
    ) -> Node:
        """A shard's type follows from the whole's. Running the op would guard on its rows."""
        rows = rows_per_rank(member.count, self._group.size)

        def shard_like(whole: Any) -> Any:
            if isinstance(whole, list | tuple):
                return [shard_like(part) for part in whole]
            shape = rows, *whole.shape[member.token_dims :]
            if not is_plain_view(node):
                return whole.new_empty(shape)
            row_stride = value_of(arguments[0]).stride(0)
            return whole.new_empty_strided(
                shape, (row_stride, *whole.stride()[member.token_dims :])
            )

        return insert_typed(node, shard_like(value_of(node)), op, arguments, keywords)

    def _gather(self, node: Node, shard: Node, member: Member) -> Node:
        value, place = value_of(node), node.next
        tokens = [self._sizes(size) for size in value.shape[: member.token_dims]]
        arguments = shard, tokens, self._group.name
        whole = insert_typed(
            place, value.new_empty(value.shape), collectives.gather_tokens, arguments, like=node
        )
        if is_contiguous(node):
            return whole
        # Later views, and the caller, rely on the strides that the value had.
        order = memory_order(node)
        whole = insert(place, aten.permute.default, whole, order, like=node)
        dense = value.new_empty([value.shape[dim] for dim in order])
        keywords = {"memory_format": torch.contiguous_format}
        whole = insert_typed(place, dense, aten.clone.default, (whole,), keywords, like=node)
        back = [order.index(dim) for dim in sorted(order)]
        return insert(place, aten.permute.default, whole, back, like=node)


def _replace_number(old: Node, new: Node | int) -> None:
    for user in list(old.users):
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda n: new if n is old else n)
    old.graph.erase_node(old)
