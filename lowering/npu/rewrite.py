"""Put the vendor's kernels in the places of a graph's ops."""

import operator
from collections.abc import Callable
from typing import Any

from torch.fx import Graph, Node

from specfx.ir import ops
from specfx.ir.comm import collectives
from specfx.ir.comm.expert_exchange import combine_tokens
from specfx.ir.comm.groups import Group
from specfx.ir.graph import static_int, value_of
from specfx.lowering.npu import across_ranks, attention, dense, experts, limits, sampling, vendor
from specfx.lowering.npu.chips import Chip
from specfx.lowering.npu.tracing import Writer

SAMPLERS: dict[Any, Callable[..., Any]] = {
    ops.filter_logits: sampling.filter_logits,
    ops.sample: sampling.sample,
}
_FUSED: dict[Any, Callable[..., Any]] = {
    collectives.linear_reduce_scatter: across_ranks.linear_reduce_scatter,
    collectives.gather_linear: across_ranks.gather_linear,
    collectives.gather_gated_mlp: across_ranks.gather_gated_mlp,
}


class Rewrite:
    """Takes the nodes of one graph, in its order."""

    def __init__(self, graph: Graph, chip: Chip, by_mc2: bool) -> None:
        self.writer, self.exchanges = Writer(graph), 0
        self._chip, self._by_mc2 = chip, by_mc2
        # Found now, since a router is gone by the time that its experts are reached.
        layers = graph.find_nodes(op="call_function", target=ops.moe_experts)
        self.hold_all = set(filter(_holds_all, layers))

    def replace(self, node: Node) -> None:
        combine = next((user for user in node.users if user.target is combine_tokens), None)
        if combine and self._by_mc2:
            self._replace_exchange(node, combine)
            return
        with self.writer.before(node):
            result = _RULES[node.target](self, node, *self.writer.operands(node.args))
        self.writer.replace(node, result)

    def _replace_exchange(self, layer: Node, combine: Node) -> None:
        dispatch = layer.all_input_nodes[0].all_input_nodes[0]
        *shards, count, _, _, group = self.writer.operands(dispatch.args)
        gate_up, down = self.writer.operands(layer.args[3:5])
        with self.writer.before(layer):
            ranks = self.ranks(group, vendor.mc2_communicator)
            x, weights, ids = shards
            result = across_ranks.experts_by_mc2(x, weights, ids, gate_up, down, count, ranks)
        self.writer.replace(combine, result)
        for node in (layer, *dispatch.users, dispatch):
            layer.graph.erase_node(node)
        self.exchanges += 1

    def ranks(self, group: str, communicator: Callable[[str], str]) -> across_ranks.Ranks:
        name = self.writer.shared(communicator, group)
        return across_ranks.Ranks(name, Group(group).size, Group(group).rank, self._chip)


def _holds_all(layer: Node) -> bool:
    held, first = static_int(value_of(layer.args[4]).shape[0]), static_int(layer.args[6])
    return first == 0 and held is not None and limits.chosen_among(layer.args[2]) == held


def _as_it_is(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _rewrite, _node, *operands: function(*operands)


def _attention(rewrite: Rewrite, node: Node, *operands: Any) -> Any:
    """The layers of a step share their places in the cache, and their mask."""
    query, key, value, key_cache, value_cache, starts, positions, *rest = operands
    shared = rewrite.writer.shared
    if node.target is ops.block_attention:
        *seen, scale = rest
        step = shared(attention.Step, *seen, 0)
    else:
        scale, window, _ = rest
        step = shared(attention.Step, starts, positions, window)
    slots, device = shared(operator.add, starts, positions), value_of(node.args[0]).device
    places = shared(attention.places_in_cache, slots, key.shape[1], device)
    return attention.attend(query, key, value, key_cache, value_cache, places, step, scale)


def _experts(rewrite: Rewrite, node: Node, *operands: Any) -> Any:
    x, weights, ids, gate_up, down, _, first, _ = operands
    first = None if node in rewrite.hold_all else first
    return experts.moe_experts(x, weights, ids, gate_up, down, first)


def _sampler(_: Rewrite, node: Node, *operands: Any) -> Any:
    return SAMPLERS[node.target](*operands, [limits.fixed_top_k(node)])


def _fused(rewrite: Rewrite, node: Node, *operands: Any) -> Any:
    return _FUSED[node.target](*operands[:-1], rewrite.ranks(operands[-1], vendor.communicator))


_RULES: dict[Any, Callable[..., Any]] = {
    ops.linear: _as_it_is(dense.linear),
    ops.gated_mlp: _as_it_is(dense.gated_mlp),
    ops.rms_norm: _as_it_is(dense.rms_norm),
    ops.add_rms_norm: _as_it_is(dense.add_rms_norm),
    ops.rope: _as_it_is(dense.rope),
    ops.moe_route: _as_it_is(experts.moe_route),
    ops.cached_attention: _attention,
    ops.block_attention: _attention,
    ops.moe_experts: _experts,
    **dict.fromkeys(SAMPLERS, _sampler),
    **dict.fromkeys(_FUSED, _fused),
}
