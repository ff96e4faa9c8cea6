"""Predict a graph's time from the bytes that it moves, its arithmetic and its collectives.

An op takes as long as its bytes or its arithmetic do, whichever is longer, and a collective takes a
latency for each round and the time to send its bytes. One model serves `"auto"` and `specfx dump`.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import sympy
from torch import SymInt, Tensor
from torch.fx import Graph, Node

from specfx.ir import ops
from specfx.ir.comm import collectives
from specfx.ir.comm.expert_exchange import TABLES, combine_tokens, dispatch_tokens
from specfx.ir.comm.fused import unfuse
from specfx.ir.comm.groups import Group
from specfx.ir.comm.transport import ONE_ROUND_BYTES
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
_MATMULS = ops.linear, ops.gated_mlp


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
    rule = _RULES.get(node.target) or _RULES.get(collectives.kind_of(node)) or _streaming
    return rule(node, call)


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


def _ranks(node: Node) -> int:
    return group.size if (group := collectives.group_of(node)) else 1


def _all_reduce(node: Node, call: Call) -> Work:
    size, ranks, machine = call.result_bytes(node), _ranks(node), call.machine
    if machine.is_direct and size < ONE_ROUND_BYTES:
        return Work(sent=(ranks - 1) * size, rounds=1)
    return Work(sent=2 * (ranks - 1) * size / ranks, rounds=1 + machine.is_direct)


def _of_shards(node: Node, call: Call, shards: Sequence[Node], matmuls: Iterable[Node]) -> Work:
    is_long = call.size(value_of(shards[0]).shape[0]) >= OVERLAP_ROWS
    is_hidden = is_long and all(each.target in _MATMULS for each in matmuls)
    return Work(sent=(_ranks(node) - 1) * call.bytes(shards), rounds=1, is_hidden=is_hidden)


def _gather_features(node: Node, call: Call) -> Work:
    return Work(sent=call.result_bytes(node) * (1 - 1 / _ranks(node)), rounds=1)


def _dispatch(node: Node, call: Call) -> Work:
    tables = operands_of(node, TABLES)
    share = _share_sent(node, call)
    # Where the sizes depend on the routing, the ranks first exchange them.
    return Work(call.bytes(tables), 0, share * call.bytes(tables), 1 + (share < _ranks(node) - 1))


def _combine(node: Node, call: Call) -> Work:
    share = _share_sent(arguments_of(node)["places"].args[0], call)
    return Work(call.result_bytes(node), 0, share * call.result_bytes(node), 1)


def _share_sent(dispatch: Node, call: Call) -> float:
    """To how many other ranks a token goes, on average."""
    ids, count, fixed_up_to = value_of(operands_of(dispatch, ("ids", "count", "fixed_up_to")))
    ranks, top_k = _ranks(dispatch), call.size(ids.shape[1])
    is_fixed = call.size(count) <= fixed_up_to or call.machine.sends_once
    return (ranks - 1) * (1 if is_fixed else 1 - (1 - 1 / ranks) ** top_k)


_RULES: dict[Any, Callable[[Node, Call], Work]] = {
    **dict.fromkeys((operator.getitem, collectives.wait, *ops.WIDENINGS), lambda *_: Work()),
    **dict.fromkeys((ops.embedding, aten.embedding.default, aten.index.Tensor), _lookup),
    **dict.fromkeys((*_MATMULS, ops.head_linear), _matmul),
    **dict.fromkeys(
        (ops.cached_attention, ops.latent_attention, ops.block_attention, ops.top_keys), _attention
    ),
    ops.moe_experts: _experts,
    collectives.split_tokens: _lookup,
    collectives.gather_features: _gather_features,
    dispatch_tokens: _dispatch,
    combine_tokens: _combine,
    "all_reduce": _all_reduce,
    "reduce_scatter": lambda node, call: _of_shards(node, call, [node], node.all_input_nodes[:1]),
    "all_gather": lambda n, call: _of_shards(n, call, tensors_among(n.args[0]), n.users),
}


def apart(graph: Graph) -> Graph:
    """A copy without fused collectives."""
    unfuse(copy := copy_of(graph))
    return copy


class Comparison:
    """Compares variants of one graph by their token counts, alike on every rank.

    The ranks' slices may be uneven, but the ops that read them are the same in every variant. So
    only the ops in which two graphs differ are priced.
    """

    def __init__(self, machine: Machine, tokens: sympy.Expr) -> None:
        first, *others = [*sorted(tokens.free_symbols, key=str), None]
        settings = [{first: n, **dict.fromkeys(others[:-1], 1)} for n in _COUNTS] if first else [{}]
        self._calls = {
            int(tokens.xreplace({s: sympy.Integer(n) for s, n in each.items()})): Call(
                machine, each
            )
            for each in settings
        }
        self._machine, self.is_static = machine, first is None

    def break_even(self, old: Graph, new: Graph, overhead: float = 0) -> int | None:
        """The fewest tokens from which `new` is always faster, if there are any."""
        examples: dict[str, Node] = {}
        counts = Counter(_kinds(new, examples))
        counts.subtract(_kinds(old, examples))
        least = None
        for tokens, call in reversed(self._calls.items()):
            works = ((n, work_of(examples[kind], call)) for kind, n in counts.items() if n)
            if overhead + math.fsum(n * work.seconds(self._machine) for n, work in works) >= 0:
                break
            least = tokens
        return least


def _kinds(graph: Graph, examples: dict[str, Node]) -> list[str]:
    """A name for each op, which ops of the same work share. `examples` gets one node for each."""

    name = cache(str)

    def form(value: Any) -> Any:
        if isinstance(value, Tensor):
            return [name(expression_of(size)) for size in value.shape], value.dtype
        return [*map(form, value)] if isinstance(value, list | tuple) else None

    kinds = []
    for node in apart(graph).nodes:
        is_work = node.op == "call_function" and not is_number(node) and not is_plain_view(node)
        if is_work and node.target is not ops.moe_experts:  # after a dispatch, its rows are room
            is_joint = collectives.kind_of(node)
            beside = [each.target for each in (*node.all_input_nodes, *node.users) if is_joint]
            kinds.append(repr((node.target, form(value_of([node, *node.all_input_nodes])), beside)))
            examples.setdefault(kinds[-1], node)
    return kinds
