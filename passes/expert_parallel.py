"""Choose how a sequence-parallel graph's tokens reach experts that are spread over the ranks.

The sequence-parallel pass leaves gathers of the tokens, their weights and their ids, then this
rank's experts, then a reduce-scatter. That is right already; this pass makes it cheaper.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, Node

from specfx.ir import ops
from specfx.ir.comm import collectives
from specfx.ir.comm.expert_exchange import (
    TABLES,
    combine_tokens,
    dispatch_tokens,
    gather_together,
    most_choices,
)
from specfx.ir.comm.fused import unfuse
from specfx.ir.comm.groups import Group
from specfx.ir.editing import insert, insert_typed, replace
from specfx.ir.graph import (
    arguments_of,
    aten,
    copy_of,
    downstream,
    is_plain_view,
    operands_of,
    source_line,
    value_of,
)
from specfx.ir.machines import Machine
from specfx.ir.report import Declined, PassRecord
from specfx.ir.shapes import same_shape
from specfx.passes.cost import break_even
from specfx.passes.layouts.experts import holds_its_share
from specfx.passes.locality import before_reshapes
from specfx.passes.sequence_parallel.fusion import fuse_with_matmuls
from specfx.passes.sequence_parallel.sizes import Sizes
from specfx.passes.shared_experts import join_scatters, postpone_readers

# Up to here `"all_to_all"` sends blocks of a fixed size, for which the host need not wait.
FEW_TOKENS = 512
_ANY_COUNT = 2**62
_FIXED_UP_TO = {"all_to_all": FEW_TOKENS, "all_to_all_fixed": _ANY_COUNT, "mc2": _ANY_COUNT}

# A target's own rule: each method and the token count from which it runs, or None if it has none.
MethodChooser = Callable[[str, Sequence[Node], Group, PassRecord], dict[str, int] | None]


@dataclass(frozen=True)
class Variant:
    """A graph for calls of at least `min_tokens`, and how its tokens reach their experts."""

    graph: Graph
    min_tokens: int
    moe_comm: str | None


def summed_experts(graph: Graph, group: Group) -> list[Node]:
    """The experts whose results are summed over the group, in one way or the other."""
    return [
        node
        for node in graph.find_nodes(op="call_function", target=ops.moe_experts)
        for user in node.users
        if collectives.group_of(user) == group
        and (collectives.is_sum(user) or user.target is collectives.reduce_scatter)
    ]


def plain_method(graph: Graph, group: Group) -> str | None:
    """How the experts' results meet where tokens are not exchanged."""
    return "all_reduce" if summed_experts(graph, group) else None


def _by_cost(graph: Graph, group: Group, machine: Machine, layers: Sequence[Node]) -> list[Variant]:
    gathering = Variant(_rewritten(graph, group, "all_gather"), 0, "all_gather")
    if group.size <= most_choices(layers, group):  # most tokens have an expert on most ranks
        return [gathering]
    sending = _rewritten(graph, group, "all_to_all", fixed_up_to=0)
    least = break_even(gathering.graph, sending, machine)
    return [gathering] if least is None else [gathering, Variant(sending, least, "all_to_all")]


def expert_parallel(
    graph: Graph, group: Group, moe_comm: str, choose: MethodChooser, machine: Machine
) -> tuple[list[Variant], PassRecord]:
    """A variant for each method that some token count calls for. The graph stays as it is."""
    record, layers = PassRecord("expert parallel"), summed_experts(graph, group)
    scattered = [layer for layer in layers if _scatter_of(layer)]
    if not scattered:
        return [Variant(graph, 0, plain_method(graph, group))], record

    obstacles = {layer: reason for layer in scattered if (reason := _obstacle(layer, group))}
    methods = choose(moe_comm, scattered, group, record)
    if methods is None and moe_comm == "mc2":
        record.decline_loudly(Declined("MC2", "the graph is not lowered for an NPU"))
    elif methods is None and moe_comm != "auto":
        methods = {moe_comm: 0}
    would_send = (
        set(methods) != {"all_gather"} if methods else group.size > most_choices(layers, group)
    )
    decline = record.declined.append if moe_comm == "auto" else record.decline_loudly
    for layer, reason in obstacles.items() if would_send else ():
        decline(Declined("all-to-all", f"{reason}, so they are gathered", source_line(layer)))
    if len(obstacles) == len(scattered):
        methods = {"all_gather": 0}
    record.changed["expert layers"] = len(scattered)
    if methods is None:
        return _by_cost(graph, group, machine, scattered), record
    return [Variant(_rewritten(graph, group, m), n, m) for m, n in methods.items()], record


def in_use(variants: Sequence[Variant], min_tokens: int) -> list[Variant]:
    """Those that run if the calls of fewer tokens do not run sequence parallel."""
    *_, first = (each for each in variants if each.min_tokens <= min_tokens)
    later = (each for each in variants if each.min_tokens > min_tokens)
    return [Variant(first.graph, min_tokens, first.moe_comm), *later]


def _scatter_of(layer: Node) -> Node | None:
    user, *others = layer.users
    return user if user.target is collectives.reduce_scatter and not others else None


def _gather_of(table: Any) -> Node | None:
    """The gather that gives a table, if its shard has the same columns."""
    gather = before_reshapes(table)
    if gather.target is not collectives.gather_tokens:
        return None
    fits = same_shape(value_of(arguments_of(gather)["shard"]).shape[1:], value_of(table).shape[1:])
    return gather if fits else None


def _obstacle(layer: Node, group: Group) -> str | None:
    if not holds_its_share(layer, group):
        return "the graph does not show which rank holds which expert"
    if not all(map(_gather_of, operands_of(layer, TABLES))):
        return "the tokens are not routed on their shards"
    return None


def _rewritten(original: Graph, group: Group, method: str, fixed_up_to: int | None = None) -> Graph:
    unfuse(graph := copy_of(original))
    sizes = Sizes(graph)
    for layer in summed_experts(graph, group):
        if scatter := _scatter_of(layer):
            count = sizes(value_of(layer).shape[0])
            if method == "all_gather" or _obstacle(layer, group):
                join_scatters(layer, scatter, count)
                _join_gathers(layer, count, group, sizes)
            else:
                fixed = _FIXED_UP_TO[method] if fixed_up_to is None else fixed_up_to
                _dispatch(layer, scatter, count, fixed, group)
    fuse_with_matmuls(graph)  # after a dispatch, a shared expert has its gather to itself
    return graph


def _dispatch(layer: Node, scatter: Node, count: Any, fixed_up_to: int, group: Group) -> None:
    shards = [arguments_of(before_reshapes(table))["shard"] for table in operands_of(layer, TABLES)]
    num_experts = arguments_of(layer)["num_experts"]
    sent = insert(layer, dispatch_tokens, *shards, count, num_experts, fixed_up_to, group.name)
    *tables, places, sizes = (insert(layer, operator.getitem, sent, index) for index in range(5))
    operands = arguments_of(layer) | dict(zip(TABLES, tables, strict=True))
    results = insert(layer, ops.moe_experts, *operands.values())
    arguments = results, places, sizes, count, fixed_up_to, group.name
    replace(scatter, insert_typed(scatter, value_of(scatter), combine_tokens, arguments))


def _join_gathers(layer: Node, count: Any, group: Group, sizes: Sizes) -> None:
    """One message for the three tables, or for those that can wait for the last of them."""
    gathers = list(dict.fromkeys(filter(None, map(_gather_of, operands_of(layer, TABLES)))))
    for gather in gathers:  # a shared expert may read the tokens before they are routed
        postpone_readers(gather, max(gathers))
    ready = max(gathers, default=layer).next
    gathers = [g for g in gathers if all(is_plain_view(n) or not n < ready for n in _readers(g))]
    if len(gathers) < 2:
        return
    shards = [arguments_of(gather)["shard"] for gather in gathers]
    joined = insert(ready, gather_together, shards, count, group.name, like=layer)
    for index, gather in enumerate(gathers):
        table = insert(ready, operator.getitem, joined, index, like=layer)
        shape = [sizes(size) for size in value_of(gather).shape]
        whole = insert_typed(ready, value_of(gather), aten.view.default, (table, shape), like=layer)
        for view in sorted({node for node in _readers(gather) if node < joined}):
            ready.prepend(view)
        replace(gather, whole)


def _readers(node: Node) -> Iterator[Node]:
    """Its users, and those of its views."""
    return (user for view in downstream(node, is_plain_view) for user in view.users)
