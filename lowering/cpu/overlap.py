"""Between hosts, compute one part of a step's tokens while another is on its way.

Each rank's shard is cut into pieces, and each piece is a round of its own. A row's bits do not
depend on its neighbours, and sums keep their order, so the results are those without overlap.
"""

import math
import operator
from collections.abc import Callable, Sequence, Set
from functools import partial
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from specfx.ir import ops
from specfx.ir.comm import collectives
from specfx.ir.comm.channel import channel_of
from specfx.ir.comm.fused import matmuls_beside
from specfx.ir.comm.groups import Group
from specfx.ir.comm.transport import add_in_order, described, parts_of
from specfx.ir.editing import insert_typed
from specfx.ir.graph import is_number, reachable, sources_of, subgraph, value_of
from specfx.ir.machines import OVERLAP_ROWS
from specfx.ir.report import PassRecord

_MOST_PIECES = 4  # each costs a wait for the labels, and reads the weights once more

Matmuls = Callable[[Tensor], list[Tensor]]  # of some rows


def pipeline(
    graph: Graph, kernels: Set[Node], build: Callable[[Graph], Any], record: PassRecord
) -> set[Node]:
    """Join each collective with the matmuls beside it, and return the kernels that it took.

    The graph must be a sequence-parallel variant, since an eager rank could not meet the pieces.
    """
    taken: set[Node] = set()
    for node in [each for each in graph.nodes if collectives.kind_of(each)]:
        if (matmuls := _ready_matmuls(node)) and {*matmuls} <= kernels - taken:
            taken |= _join(node, matmuls, kernels, build)
            record.changed["overlapped collectives"] += 1
            record.fusions.append(f"{collectives.kind_of(node)} in pieces")
    return taken


def _ready_matmuls(node: Node) -> list[Node]:
    """They run where the collective did, so their weights must be ready by then."""
    matmuls = matmuls_beside(node)
    is_ready = all(each is node or each < node for each in sources_of(_with_widenings(matmuls)))
    return matmuls if is_ready else []


def _with_widenings(matmuls: list[Node]) -> list[Node]:
    def widenings(node: Node) -> list[Node]:
        return [each for each in node.all_input_nodes if each.target in ops.WIDENINGS]

    return sorted(reachable(matmuls, widenings))


def _join(
    node: Node, matmuls: list[Node], kernels: Set[Node], build: Callable[[Graph], Any]
) -> set[Node]:
    inner = [each for each in _with_widenings(matmuls) if each in kernels]
    rows: Any = matmuls[0].args[0]
    others = [each for each in sources_of(inner) if each is not rows]
    tensors, numbers = [*filterfalse(is_number, others)], [*filter(is_number, others)]
    program = build(subgraph([rows, *tensors, *numbers], inner, matmuls))
    function: Callable[..., list[Tensor]]
    if node.target is collectives.gather_tokens:
        function, results, arguments = _gather_then, matmuls, node.args
    else:
        function, results, arguments = _scatter_after, [node], (rows, node.args[-1])
    joined, operands = _Joined(function, program), (tensors, numbers, arguments)
    call = insert_typed(node, list(value_of(results)), joined, operands)
    for index, result in enumerate(results):
        item = insert_typed(node, value_of(result), operator.getitem, (call, index), like=result)
        result.replace_all_uses_with(item)
        item.meta = result.meta
    for old in sorted({node, *inner}, reverse=True):
        node.graph.erase_node(old)
    return set(inner)


class _Joined:
    """A collective and the program of its matmuls, as one call in a lowered graph."""

    def __init__(self, function: Callable[..., list[Tensor]], program: Any) -> None:
        self.__name__ = "cpu_overlap"  # how FX prints the call
        self._function, self._program = function, program

    def __call__(
        self, weights: Sequence[Tensor], numbers: Sequence[int], arguments: Sequence[Any]
    ) -> list[Tensor]:
        return self._function(lambda rows: self._program([rows, *weights], numbers), *arguments)


def _pieces(rows: int) -> list[slice]:
    count = min(_MOST_PIECES, rows // OVERLAP_ROWS)
    return [slice(rows * at // count, rows * (at + 1) // count) for at in range(count)]


def _gather_then(
    matmuls: Matmuls, shard: Tensor, tokens: Sequence[int], group: str
) -> list[Tensor]:
    """While a piece arrives, compute this rank's own, and the others' piece before it."""
    ranks = Group(group)
    if not (pieces := _pieces(len(shard))):
        return matmuls(collectives.gather_tokens(shard, tokens, group))
    whole = shard.new_empty((collectives.counted(shard, tokens, ranks), shard.shape[1]))
    parts, results = parts_of(whole, ranks.size), list[Tensor]()
    parts[ranks.rank].copy_(shard[: len(parts[ranks.rank])])

    def compute(due: list[tuple[int, slice]]) -> None:
        products = matmuls(torch.cat([parts[rank][piece] for rank, piece in due]))
        results[:] = results or [each.new_empty((len(whole), each.shape[1])) for each in products]
        for result, product in zip(results, products, strict=True):
            places = [parts_of(result, ranks.size)[rank][piece] for rank, piece in due]
            for place, rows in zip(places, product.split([*map(len, places)]), strict=True):
                place.copy_(rows)

    arrived: list[tuple[int, slice]] = []
    for piece in pieces:
        places = [part[piece] for part in parts]
        label = described(f"rows {piece.start} on of an all-gather", whole.dtype, *whole.shape)
        meanwhile = partial(compute, [(ranks.rank, piece), *arrived])
        channel_of(ranks).exchange(label, [places[ranks.rank]] * ranks.size, places, meanwhile)
        arrived = [(rank, piece) for rank in range(ranks.size) if rank != ranks.rank]
    compute(arrived)
    return [result.view(*tokens, -1) for result in results]


def _scatter_after(matmuls: Matmuls, x: Tensor, group: str) -> list[Tensor]:
    """While a piece leaves, compute this rank's own, and the others' piece after it."""
    ranks, count = Group(group), math.prod(x.shape[:-1])
    parts = parts_of(x.reshape(count, x.shape[-1]), ranks.size)
    if not (pieces := _pieces(len(parts[0]))):
        return [collectives.reduce_scatter(*matmuls(x), x.ndim - 1, group)]
    peers = [rank for rank in range(ranks.size) if rank != ranks.rank]
    terms: dict[tuple[int, int], Tensor] = {}  # by the rank that sums them, and their piece

    def compute(due: list[tuple[int, int]]) -> None:
        rows = [parts[rank][pieces[at]] for rank, at in due if at < len(pieces)]
        (product,) = matmuls(torch.cat(rows))
        terms.update(zip(due, product.split([*map(len, rows)]), strict=False))

    compute([(peer, 0) for peer in peers])
    shard = terms[peers[0], 0].new_zeros((len(parts[0]), terms[peers[0], 0].shape[1]))
    for at, piece in enumerate(pieces):
        sums = shard[: len(parts[ranks.rank])][piece]
        outgoing = [terms.pop((rank, at), sums) for rank in range(ranks.size)]
        incoming = [torch.empty_like(sums) for _ in outgoing]
        label = described(
            f"rows {piece.start} on of a reduce-scatter", x.dtype, count, len(shard.T)
        )
        meanwhile = partial(compute, [(ranks.rank, at), *((peer, at + 1) for peer in peers)])
        channel_of(ranks).exchange(label, outgoing, incoming, meanwhile)
        incoming[ranks.rank] = terms.pop((ranks.rank, at))
        add_in_order(incoming, sums)
    return [shard]
