"""All-reduce, token-local work, next layer -> reduce-scatter, that work on a shard, all-gather."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Graph, Node

from specfx.ir.comm import collectives
from specfx.ir.graph import copy_of, is_number, reachable, state_of
from specfx.ir.layouts import REPLICATED, TokenSplit
from specfx.ir.report import PassRecord
from specfx.passes.layouts import Typing
from specfx.passes.locality import is_uniform
from specfx.passes.sequence_parallel.declines import explain
from specfx.passes.sequence_parallel.fusion import fuse_with_matmuls
from specfx.passes.sequence_parallel.regions import grow_regions, reads_a_size, trim
from specfx.passes.sequence_parallel.rewrite import rewrite


@dataclass(frozen=True)
class Sharded:
    """A graph whose token-local work runs on shards."""

    graph: Graph
    splits: tuple[TokenSplit, ...]
    # The graph is right only if these nodes of it are the same on every rank.
    relies_on: tuple[Node, ...]
    # The original's nodes that now run on shards, with their token counts.
    moved: Mapping[Node, Any]


def sequence_parallel(graph: Graph, typing: Typing) -> tuple[Sharded | None, PassRecord]:
    """The sequence-parallel variant of a graph, if it has one. The graph itself stays as it is."""
    grown = grow_regions(graph, typing.group, lambda node: typing.layouts.get(node) == REPLICATED)
    regions = trim(grown)
    record = explain(graph, typing, grown, regions)
    if not regions:
        return None, record

    twins: dict[Node, Node] = {}
    variant = copy_of(graph, twins)
    moved = {
        twins[node]: replace(member, sources=tuple(twins[source] for source in member.sources))
        for node, member in regions.items()
    }
    rewrite(variant, moved, typing.group)
    fuse_with_matmuls(variant)

    sums = [member for member in regions.values() if not member.sources]
    record.changed["regions"] = len(sums)
    splits = dict.fromkeys(TokenSplit.of(member.count, typing.group.size) for member in sums)
    inherited = set(twins.values())
    gathers = [
        n for n in variant.nodes if collectives.kind_of(n) == "all_gather" and n not in inherited
    ]
    counts = {node: member.count for node, member in regions.items() if member.sources}
    return Sharded(variant, tuple(splits), _ancestors(gathers), counts), record


def _ancestors(gathers: list[Node]) -> tuple[Node, ...]:
    """The gathers and all that their shards are computed from, back to other collectives."""

    def sources(node: Node) -> list[Node]:
        if collectives.kind_of(node):
            return node.all_input_nodes[:1] if node in gathers else []
        only_sizes = is_uniform(node) or reads_a_size(node)
        operands = (each for each in node.all_input_nodes if each not in state_of(node))
        return [each for each in operands if is_number(each) or not only_sizes]

    return tuple(sorted(reachable(gathers, sources)))
