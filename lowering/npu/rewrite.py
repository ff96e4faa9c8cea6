"""Put the vendor's kernels in the places of a graph's ops."""

from collections.abc import Callable, Set
from typing import Any, cast

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from specfx.ir import ops
from specfx.ir.comm.expert_exchange import TABLES, combine_tokens
from specfx.ir.comm.groups import Group
from specfx.ir.graph import arguments_of, operands_of, static_int, value_of
from specfx.ir.packing import Rows
from specfx.lowering.base import Kernel
from specfx.lowering.npu import across_ranks, limits, quantised, vendor
from specfx.lowering.npu.chips import Chip
from specfx.lowering.npu.tracing import Writer


class Rewrite:
    """Takes the nodes of one graph, in its order."""

    def __init__(self, graph: Graph, chip: Chip, by_mc2: bool) -> None:
        self.writer, self.exchanges = Writer(graph), 0
        self._chip, self._by_mc2 = chip, by_mc2
        # Found now, since a router is gone by the time that its experts are reached.
        layers = graph.find_nodes(op="call_function", target=ops.moe_experts)
        self.hold_all = set(filter(_holds_all, layers))

    def replace(self, node: Node, kernel: Kernel) -> None:
        combine = next((user for user in node.users if user.target is combine_tokens), None)
        if combine and self._by_mc2:
            self._replace_exchange(node, combine)
            return
        with self.writer.before(node):
            result = kernel.emit(self, node, **self.writer.operands(arguments_of(node)))
        self.writer.replace(node, result)

    def replace_quantised(self, node: Node, widenings: Set[Node]) -> None:
        def rows(source: Node) -> Any:
            return Rows(*cast(Any, source.args)) if source in widenings else source

        with self.writer.before(node):
            operands = self.writer.operands(map_arg(node.args, rows))
            result = quantised.READERS[node.target](*operands)
        self.writer.replace(node, result)
        for widening in widenings:
            node.graph.erase_node(widening)

    def _replace_exchange(self, layer: Node, combine: Node) -> None:
        dispatch = layer.all_input_nodes[0].all_input_nodes[0]
        x, weights, ids, count, group = self.writer.operands(
            operands_of(dispatch, (*TABLES, "count", "group"))
        )
        gate_up, down = self.writer.operands(operands_of(layer, ("gate_up", "down")))
        with self.writer.before(layer):
            ranks = self.ranks(group, vendor.mc2_communicator)
            result = across_ranks.experts_by_mc2(x, weights, ids, gate_up, down, count, ranks)
        self.writer.replace(combine, result)
        for node in (layer, *dispatch.users, dispatch):
            layer.graph.erase_node(node)
        self.exchanges += 1

    def ranks(self, group: str, communicator: Callable[[str], str]) -> across_ranks.Ranks:
        name = self.writer.shared(communicator, group)
        return across_ranks.Ranks(name, Group(group).size, Group(group).rank, self._chip)


def _holds_all(layer: Node) -> bool:
    ids, down, first = operands_of(layer, ("ids", "down", "first_expert"))
    held = static_int(value_of(down).shape[0])
    return static_int(first) == 0 and held is not None and limits.chosen_among(ids) == held
