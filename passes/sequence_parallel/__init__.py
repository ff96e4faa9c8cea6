"""All-reduce, token-local work, next layer -> reduce-scatter, that work on a shard, all-gather."""

from dataclasses import dataclass, replace

from torch.fx import Graph, Node

from specfx.ir import collectives
from specfx.ir.layouts import REPLICATED, TokenSplit
from specfx.ir.report import StageRecord
from specfx.passes.layouts import Typing
from specfx.passes.locality import is_reshape, is_uniform
from specfx.passes.sequence_parallel.declines import explain
from specfx.passes.sequence_parallel.fusion import fuse_with_matmuls
from specfx.passes.sequence_parallel.regions import Regions, grow_regions, trim
from specfx.passes.sequence_parallel.rewrite import rewrite


@dataclass(frozen=True)
class Variant:
    graph: Graph
    splits: tuple[TokenSplit, ...]
    # Nodes of the plain graph. The variant is right only if they are the same on every rank.
    relies_on: tuple[Node, ...]


def sequence_parallel(graph: Graph, typing: Typing) -> tuple[Variant | None, StageRecord]:
    """The sequence-parallel variant of a graph, if it has one. The graph itself stays as it is."""
    grown = grow_regions(graph, typing.group, lambda node: typing.layouts.get(node) == REPLICATED)
    regions = trim(grown)
    record = explain(graph, typing, grown, regions)
    if not regions:
        return None, record

    variant, twins = Graph(graph.owning_module), dict[Node, Node]()
    variant.output(variant.graph_copy(graph, twins))
    moved = {
        twins[node]: replace(member, sources=tuple(twins[source] for source in member.sources))
        for node, member in regions.items()
    }
    rewrite(variant, moved, typing.group)
    fuse_with_matmuls(variant)

    sums = [member for member in regions.values() if not member.sources]
    record.changed["regions"] = len(sums)
    splits = dict.fromkeys(TokenSplit.of(member.count, typing.group.size) for member in sums)
    return Variant(variant, tuple(splits), _ancestors(regions)), record


def _ancestors(regions: Regions) -> tuple[Node, ...]:
    """The regions and all that they are computed from, back to the collectives."""
    found, pending = dict[Node, None](), list(regions)
    while pending:
        node = pending.pop()
        if node not in found and not collectives.kind_of(node):
            found[node] = None
            if not is_uniform(node):
                pending += node.all_input_nodes[: 1 if is_reshape(node) else None]
    return tuple(sorted(found))
