"""Predict a graph's time from the bytes that it moves, its arithmetic and its collectives.

An op takes as long as its bytes or its arithmetic do, whichever is longer, and a collective takes a
latency for each round and the time to send its bytes. One model serves `"auto"` and `specfx dump`.
"""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
from torch import SymInt, Tensor
from torch.fx import Graph, Node

from specfx.ir import ops
from specfx.ir.comm import collectives
from specfx.ir.comm.expert_exchange import TABLES, combine_tokens, dispatch_tokens, gather_together
from specfx.ir.comm.fused import MATMULS, unfuse
from specfx.ir.comm.groups import Group
from specfx.ir.comm.transport import ONE_ROUND_BYTES, rows_per_rank
from specfx.ir.graph import (
    arguments_of,
    aten,
    base_of,
    copy_of,
    is_number,
    is_plain_view,
    operands_of,
    size_as_traced,
    state_of,
    tensors_among,
    value_of,
)
from specfx.ir.layouts import expression_of
from specfx.ir.machines import OVERLAP_ROWS, Machine

_COUNTS = [1 << power for power in range(16)]  # of tokens, at which graphs are compared


class Work(NamedTuple):
    """What one rank does."""

    bytes: float = 0  # read and written in its own memory
    flops: float = 0
    sent: float = 0
    rounds: int = 0  # of messages
    is_hidden: bool = False  # whether a matmul beside it can hide what it sends

    def seconds(self, machine: Machine) -> float:
        if not any(self):
            return 0
        local = max(self.bytes / machine.bandwidth, self.flops / machine.flops)
        sending = self.sent / machine.link_bandwidth * (1 - machine.hidden * self.is_hidden)
        return machine.launch + local + self.rounds * machine.latency + sending


@dataclass
class Call:
    """One call of a graph: values for its sizes, and what its sizes do not show."""

    machine: Machine
    symbols: Mapping[sympy.Expr, int]  # any other is as it was traced
    sequences: int = 1
    context: int = 0  # the tokens that each sequence has before this call
    _known: dict[sympy.Expr, int] = field(default_factory=dict)  # since sympy is slow

    def size(self, number: Any) -> int:
        if not isinstance(number, SymInt):
            return int(number)
        if (expression := expression_of(number)) not in self._known:
            value = expression.xreplace({s: sympy.Integer(n) for s, n in self.symbols.items()})
            is_known = value.is_number
            self._known[expression] = int(value) if is_known else size_as_traced(number) or 1
        return self._known[expression]

    def count(self, node: Node) -> int:
        return math.prod(map(self.size, value_of(node).shape))

    def bytes(self, nodes: Any) -> int:
        """A packed weight counts as it is held, and a broadcast value once."""
        total = 0
        for node in tensors_among(nodes):
            base = base_of(node)
            if base.target in ops.WIDENINGS:
                total += self.bytes(base.args) * self.count(node) // self.count(base)
            else:
                total += min(self._bytes_of(value_of(each)) for each in (node, base))
        return total

    def result_bytes(self, node: Node) -> int:
        return self._bytes_of(value_of(node))

    def _bytes_of(self, value: Any) -> int:
        if isinstance(value, list | tuple):
            return sum(map(self._bytes_of, value))
        is_tensor = isinstance(value, Tensor)
        return math.prod(map(self.size, value.shape)) * value.itemsize if is_tensor else 0


def work_of(node: Node, call: Call) -> Work:
    """The node is no fused collective."""
    if node.op != "call_function" or is_number(node) or is_plain_view(node):
        return Work()
    return _RULES.get(node.target, _collective if collectives.kind_of(node) else _streaming)(
        node, call
    )


def _streaming(node: Node, call: Call) -> Work:
    state = state_of(node)
    operands = [each for each in node.all_input_nodes if each not in state]
    # A recurrent op reads and writes one row of its first state for each sequence.
    rows = [call.bytes(each) / call.size(value_of(each).shape[0]) for each in state[:1]]
    return Work(call.bytes(operands) + call.result_bytes(node) + 2 * call.sequences * sum(rows))


def _lookup(node: Node, call: Call) -> Work:
    return Work(2 * call.result_bytes(node))


def _matmul(node: Node, call: Call) -> Work:
    x, *weights = operands_of(node, ("x", *(ops.DEFINITIONS[node.target].weights or ["weight"])))
    rows = call.count(x) / max(1, call.size(value_of(x).shape[-1]))
    rows /= call.size(value_of(x).shape[1]) if node.target is ops.head_linear else 1
    return _streaming(node, call)._replace(flops=2 * rows * sum(map(call.count, weights)))


def _experts(node: Node, call: Call) -> Work:
    """Routing is taken to be even, and so each rank to hold the mean number of experts."""
    x, ids, *stacks, experts = operands_of(node, ("x", "ids", "gate_up", "down", "num_experts"))
    (tokens, top_k), experts = map(call.size, value_of(ids).shape), call.size(value_of(experts))
    group = next(filter(None, map(_group_after, node.users)), None)
    held, own = experts / (group.size if group else 1), call.size(value_of(stacks[0]).shape[0])
    chosen = held * (1 - (1 - top_k / experts) ** tokens)
    weights = call.bytes(stacks) // max(1, own) * chosen
    products = sum(map(call.count, stacks)) // max(1, own) * tokens * top_k * held / experts
    return Work(weights + 2 * call.bytes(x), 2 * products)


def _group_after(user: Node) -> Group | None:
    """A shared expert's results may join the experts' on their way to the sum."""
    is_joining = user.target is aten.cat.default
    return collectives.group_of(next(iter(user.users)) if is_joining else user)


def _attention(node: Node, call: Call) -> Work:
    given, caches = arguments_of(node), state_of(node)
    tokens, heads, depth = map(call.size, value_of(given["query"]).shape)
    seen = min(call.context + (tokens / call.sequences + 1) / 2, given.get("window") or math.inf)
    if chosen := given.get("chosen"):
        seen = min(seen, call.size(value_of(chosen).shape[-1]))
    slot = sum(call.bytes(cache) / call.size(value_of(cache).shape[1]) for cache in caches)
    width = 0 if node.target is ops.top_keys else call.size(value_of(node).shape[-1])
    moved = call.bytes([given["query"], node]) + slot * (tokens + call.sequences * seen)
    return Work(moved, 2 * tokens * heads * (depth + width) * seen)


def _collective(node: Node, call: Call) -> Work:
    if node.target is collectives.gather_features:
        return Work(sent=call.result_bytes(node) * (1 - 1 / _ranks(node)), rounds=1)
    if (rule := _TRAFFIC.get(node.target)) is None:  # another of torch's own
        return Work(sent=call.result_bytes(node), rounds=1)
    rows = call.count(first := _sent_by(node)[0]) // max(1, _features(node, first, call))
    return rule(node, rows if collectives.is_sum(node) else rows * _ranks(node), call)


def _ranks(node: Node) -> int:
    return group.size if (group := collectives.group_of(node)) else 1


def _sent_by(node: Node) -> list[Node]:
    """Values with a row for each token: of all tokens for an all-reduce, and else of a shard."""
    if node.target is dispatch_tokens:
        return operands_of(node, TABLES)
    return tensors_among(node.args[0]) if collectives.kind_of(node) == "all_gather" else [node]


def _features(node: Node, value: Node, call: Call) -> int:
    shape = value_of(value).shape
    return math.prod(map(call.size, shape[-1:] if collectives.is_sum(node) else shape[1:]))


def _row_bytes(node: Node, call: Call) -> int:
    return sum(_features(node, each, call) * value_of(each).itemsize for each in _sent_by(node))


def _all_reduce(node: Node, tokens: int, call: Call) -> Work:
    size, ranks, machine = tokens * _row_bytes(node, call), _ranks(node), call.machine
    if machine.is_direct and size < ONE_ROUND_BYTES:
        return Work(sent=(ranks - 1) * size, rounds=1)
    return Work(sent=2 * (ranks - 1) * size / ranks, rounds=1 + machine.is_direct)


def _of_shards(node: Node, tokens: int, call: Call) -> Work:
    rows, is_gather = rows_per_rank(tokens, _ranks(node)), collectives.kind_of(node) == "all_gather"
    beside = node.users if is_gather else node.all_input_nodes[:1]
    is_hidden = rows >= OVERLAP_ROWS and all(each.target in MATMULS for each in beside)
    sent = (_ranks(node) - 1) * rows * _row_bytes(node, call)
    return Work(sent=sent, rounds=1, is_hidden=is_hidden)


def _all_to_all(node: Node, tokens: int, call: Call) -> Work:
    """Each token goes only to the ranks of its experts, once the ranks have exchanged the sizes."""
    dispatch = node if node.target is dispatch_tokens else arguments_of(node)["places"].args[0]
    ids, fixed_up_to = value_of(operands_of(dispatch, ("ids", "fixed_up_to")))
    ranks, is_fixed = _ranks(node), tokens <= fixed_up_to or call.machine.sends_once
    chance = 1 if is_fixed else 1 - (1 - 1 / ranks) ** call.size(ids.shape[1])
    shard = rows_per_rank(tokens, ranks) * _row_bytes(node, call)
    return Work(shard, 0, (ranks - 1) * chance * shard, 1 + (node is dispatch and not is_fixed))


# What a collective does for some number of tokens.
_TRAFFIC: dict[Any, Callable[[Node, int, Call], Work]] = {
    **dict.fromkeys(
        (collectives.all_reduce, collectives.functional.all_reduce.default), _all_reduce
    ),
    **dict.fromkeys(
        (collectives.reduce_scatter, collectives.gather_tokens, gather_together), _of_shards
    ),
    **dict.fromkeys((dispatch_tokens, combine_tokens), _all_to_all),
}
_RULES: dict[Any, Callable[[Node, Call], Work]] = {
    **dict.fromkeys((operator.getitem, collectives.wait, *ops.WIDENINGS), lambda *_: Work()),
    **dict.fromkeys((ops.embedding, aten.embedding.default, aten.index.Tensor), _lookup),
    **dict.fromkeys((*MATMULS, ops.head_linear), _matmul),
    **dict.fromkeys(
        (ops.cached_attention, ops.latent_attention, ops.block_attention, ops.top_keys), _attention
    ),
    ops.moe_experts: _experts,
    collectives.split_tokens: _lookup,
}


def apart(graph: Graph) -> Graph:
    """A copy without fused collectives."""
    unfuse(copy := copy_of(graph))
    return copy


def seconds_per_token(nodes: Mapping[Node, Any], machine: Machine) -> float:
    """Of token-local ops, each with its number of tokens. Reading their weights does not count."""
    call, seconds = Call(machine, {}), []
    for node, tokens in nodes.items():
        if (work := work_of(node, call)).bytes and (count := call.size(tokens)):
            moved, flops = 2 * call.result_bytes(node) // count, work.flops // count
            seconds.append(max(moved / machine.bandwidth, flops / machine.flops))
    return math.fsum(seconds)


def break_even(
    old: Graph, new: Graph, machine: Machine, saved: Callable[[int], float] = lambda _: 0
) -> int | None:
    """The fewest tokens from which the collectives of `new` always cost less than is `saved`.

    Only the features of a token count, and never the sizes that were traced or a rank's slices. So
    every rank finds the same, whenever it compiles.
    """
    call, least = Call(machine, {}), None
    joint = [[n for n in apart(graph).nodes if n.target in _TRAFFIC] for graph in (old, new)]
    for tokens in reversed(_COUNTS):
        before, after = (
            math.fsum(_TRAFFIC[n.target](n, tokens, call).seconds(machine) for n in nodes)
            for nodes in joint
        )
        if after - before >= saved(tokens):
            break
        least = tokens
    return least
