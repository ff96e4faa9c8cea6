"""Decide which nodes run on a shard. A region starts at a sum and takes in token-local work."""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, Node

from specfx.ir import ops
from specfx.ir.comm import collectives
from specfx.ir.comm.groups import Group
from specfx.ir.graph import (
    arguments_of,
    aten,
    is_number,
    is_plain_view,
    operands_of,
    tensors_among,
    value_of,
)
from specfx.ir.shapes import first_result, same_shape, same_size
from specfx.passes.locality import Locality, before_reshapes, is_reshape, locality_of
from specfx.passes.sequence_parallel.sizes import can_build


@dataclass(frozen=True)
class Member:
    """A node that runs on a shard of its first `token_dims` dimensions, flattened."""

    token_dims: int
    count: Any  # of tokens: an int or a SymInt
    sources: tuple[Node, ...] = ()  # the inputs that it takes as shards; none for a sum


Regions = dict[Node, Member]

_NO_WORK = (collectives.wait, aten.clone.default, aten.copy.default)


def sums_of(graph: Graph, group: Group) -> list[Node]:
    return [n for n in graph.nodes if collectives.is_sum(n) and collectives.group_of(n) == group]


def grow_regions(graph: Graph, group: Group, is_replicated: Callable[[Node], bool]) -> Regions:
    """Every node that could run on a shard. One that differs between ranks never can."""
    regions: Regions = {}
    sums = set(sums_of(graph, group))
    for node in graph.nodes:
        member = None
        if node in sums:
            shape = value_of(node).shape
            member = Member(len(shape) - 1, math.prod(shape[:-1])) if len(shape) > 1 else None
        elif any(source in regions for source in node.all_input_nodes) and is_replicated(node):
            member = _member(node, regions)
        if member and all(map(can_build, first_result(node).shape)):
            regions[node] = member
    return regions


def sharded_locality(node: Node) -> Locality | None:
    if node.target is aten.stack.default:
        operands = tensors_among(node.args[0])
        ndim = value_of(node).ndim
        moved = range(arguments_of(node)["dim"] % ndim - (ndim - 1), 0)
        return Locality(operands, list(moved))
    locality = locality_of(node)
    return locality if locality and locality.takes_any_rows else None


def _member(node: Node, regions: Regions) -> Member | None:
    if node.target in (operator.getitem, collectives.wait):
        source = node.all_input_nodes[0]
        return Member(regions[source].token_dims, regions[source].count, (source,))
    if is_reshape(node):
        source = node.all_input_nodes[0]
        count, shape = regions[source].count, value_of(node).shape
        fits = (k for k in range(len(shape), 0, -1) if same_size(math.prod(shape[:k]), count))
        return next((Member(token_dims, count, (source,)) for token_dims in fits), None)
    locality = sharded_locality(node)
    if locality is None or any(weight in regions for weight in locality.weights):
        return None
    shape = first_result(node).shape
    # Dimensions of size 1 can count as tokens or as features, so there may be several ways.
    for token_dims in range(min(locality.ndim + min(locality.dims, default=0), len(shape)), 0, -1):
        count, features = math.prod(shape[:token_dims]), locality.ndim - token_dims
        sources = tuple(
            operand
            for operand in locality.operands
            if operand in regions
            and value_of(operand).device == first_result(node).device  # the group's own
            and same_size(regions[operand].count, count)
            and same_size(math.prod(token_shape(operand, features)), count)
        )
        if sources:
            return Member(token_dims, count, sources)
    return None


def token_shape(operand: Node, features: int) -> Any:
    shape = value_of(operand).shape
    return shape[: max(0, len(shape) - features)]


def is_alike_for_all_tokens(operand: Node, features: int) -> bool:
    shape = token_shape(operand, features)
    return same_shape(shape, [1] * len(shape))


def whole_users(node: Node, regions: Mapping[Node, Member]) -> list[Node]:
    """The users that need all of a member's tokens."""
    return [
        user
        for user in node.users
        if not (user in regions and node in regions[user].sources) and not reads_a_size(user)
    ]


def reads_a_size(node: Node) -> bool:
    sizes = (aten.sym_size.int, aten.sym_numel.default)
    return node.target in sizes and is_number(node) and can_build(value_of(node))


def trim(regions: Regions) -> Regions:
    """Leave out what would cost an all-gather and save nothing."""
    # What follows from gathered values alone can be computed from them.
    # Not so a choice of experts: it decides where a token goes, and no rank should route them all.
    experts = (user for node in regions for user in node.users if user.target is ops.moe_experts)
    tables = (table for layer in experts for table in operands_of(layer, ("weights", "ids")))
    choices = set(map(before_reshapes, tables))
    derivable: set[Node] = set()
    for node, member in regions.items():
        if (
            member.sources
            and node not in choices
            and all(s in derivable or whole_users(s, regions) for s in member.sources)
        ):
            derivable.add(node)

    kept: Regions = {}
    for node, member in reversed(regions.items()):
        is_free = not member.sources or is_plain_view(node) or node.target in _NO_WORK
        feeds_a_shard = any(user in kept and node in kept[user].sources for user in node.users)
        if feeds_a_shard or not (is_free or node in derivable):
            kept[node] = member
    # The parts of a result go wherever it goes.
    return {
        node: member
        for node, member in regions.items()
        if node in kept or (node.target is operator.getitem and node.args[0] in kept)
    }
