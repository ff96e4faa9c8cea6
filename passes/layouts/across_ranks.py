"""The rules for collectives and splits."""

import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
from torch.fx import Node

from specfx.ir.comm import collectives
from specfx.ir.comm.collectives import functional
from specfx.ir.comm.expert_exchange import combine_tokens, dispatch_tokens, gather_together
from specfx.ir.graph import (
    SPLITS,
    arguments_of,
    aten,
    downstream,
    is_plain_view,
    operands_of,
    packet_of,
    size_as_traced,
    value_of,
)
from specfx.ir.layouts import REPLICATED, UNKNOWN, VARYING, Kind, Layout, TokenSplit, expression_of
from specfx.passes.layouts import experts
from specfx.passes.layouts.faults import Problem
from specfx.passes.layouts.padding import split_of
from specfx.passes.layouts.partials import is_share
from specfx.passes.layouts.state import Typing


def layout_of(node: Node, typing: Typing) -> Layout:
    rule = _RULES.get(node.target)
    return rule(node, node.all_input_nodes[0], typing) if rule else UNKNOWN


def _check_terms(node: Node, x: Node, typing: Typing) -> None:
    kind = typing.of(x).kind
    how = arguments_of(node).get("reduce_op", "sum")
    if kind is Kind.TOKENS:
        typing.fault(Problem.MIXES_TOKENS, node)
    elif kind is Kind.PARTIAL and how not in ("sum", "avg"):
        typing.fault(Problem.PARTIAL_AS_WHOLE, node, certain=False)
    elif kind is Kind.REPLICATED and how == "sum" and not is_share(x, typing):
        typing.fault(Problem.SUMS_REPLICATED, node)


def _shard_of(node: Node, x: Node, typing: Typing) -> Layout:
    if x in typing.padded:
        return Layout(Kind.TOKENS, 0, typing.padded[x][1])
    count = math.prod(value_of(x).shape[: value_of(arguments_of(node)["token_dims"])])
    return Layout(Kind.TOKENS, 0, TokenSplit.of(count, typing.group.size))


def _all_reduce(node: Node, x: Node, typing: Typing) -> Layout:
    for term in node.all_input_nodes:
        _check_terms(node, term, typing)
    return REPLICATED


def _reduce_scatter(node: Node, x: Node, typing: Typing) -> Layout:
    _check_terms(node, x, typing)
    return _shard_of(node, x, typing)


def _torch_reduce_scatter(node: Node, x: Node, typing: Typing) -> Layout:
    _check_terms(node, x, typing)
    if not typing.ranks_compared:  # in a model that is being compiled, the rows could be anything
        return UNKNOWN
    dim, first = 0, next(iter(x.all_input_nodes), x)
    # To scatter another dimension, torch stacks its chunks on the first.
    if x.target is aten.cat.default and first.target is operator.getitem:
        chunks = first.all_input_nodes[0]
        if chunks.target in SPLITS:
            x = chunks.all_input_nodes[0]
            dim = arguments_of(chunks)["dim"] % value_of(x).ndim
    if dim and dim == value_of(x).ndim - 1:
        return VARYING
    return Layout(Kind.TOKENS, dim, split_of(x, dim, typing))


_SPLITTING = {
    Kind.PARTIAL: Problem.PARTIAL_AS_WHOLE,
    Kind.TOKENS: Problem.SPLITS_VARYING,
    Kind.VARYING: Problem.SPLITS_VARYING,
    Kind.UNKNOWN: Problem.UNDECLARED,
}


def _split(node: Node, x: Node, typing: Typing) -> Layout:
    layout = typing.of(x)
    if problem := _SPLITTING.get(layout.kind):
        typing.fault(problem, node, layout.kind is not Kind.UNKNOWN, layout.unknowns)
    return _shard_of(node, x, typing)


def _gather(node: Node, x: Node, typing: Typing) -> Layout:
    _check_shard(node, typing.of(x), math.prod(value_of(arguments_of(node)["tokens"])), typing)
    return REPLICATED


def _gather_together(node: Node, _: Node, typing: Typing) -> Layout:
    shards, count = operands_of(node, ("shards", "count"))
    for shard in shards:
        _check_shard(node, typing.of(shard), value_of(count), typing)
    return REPLICATED


def _check_shard(node: Node, layout: Layout, count: Any, typing: Typing) -> None:
    if layout.kind is Kind.PARTIAL:
        typing.fault(Problem.PARTIAL_AS_WHOLE, node)
    elif layout.kind is Kind.REPLICATED or (layout.split and layout.dim != 0):
        typing.fault(Problem.GATHERS_WHOLE, node)
    elif layout.split:
        _check_count(node, TokenSplit.of(count, layout.split.ranks), layout.split, typing)
    elif not typing.ranks_compared:  # it may be a shard that the caller made
        typing.fault(Problem.GATHERS_WHOLE, node, certain=False)


def _check_count(node: Node, given: TokenSplit, split: TokenSplit, typing: Typing) -> None:
    if sympy.expand(given.count - split.count) == 0:
        return
    if given.count == split.rows * split.ranks:
        typing.padded[node] = 0, split
    elif given.example != split.example or not typing.ranks_compared:
        typing.fault(Problem.WRONG_COUNT, node, certain=given.example != split.example)


def _torch_gather(node: Node, x: Node, typing: Typing) -> Layout:
    layout = typing.of(x)
    if layout.kind is Kind.PARTIAL and not _is_added_up(node):
        typing.fault(Problem.PARTIAL_AS_WHOLE, node, certain=False)
    if layout.split and layout.dim == 0:
        rows = value_of(x).shape[0]
        may_be_padded = expression_of(rows) == layout.split.rows and layout.split.padding != 0
        if may_be_padded or size_as_traced(rows * layout.split.ranks) != layout.split.example:
            typing.padded[node] = 0, layout.split
    return REPLICATED


def _is_added_up(terms: Node) -> bool:
    views = downstream(terms, lambda user: is_plain_view(user) or user.target is collectives.wait)
    return any(packet_of(user) in (aten.sum, aten.add) for view in views for user in view.users)


def _broadcast(node: Node, x: Node, typing: Typing) -> Layout:
    if typing.of(x).kind is Kind.PARTIAL:
        typing.fault(Problem.PARTIAL_AS_WHOLE, node, certain=False)
    return REPLICATED


def _gather_features(node: Node, x: Node, typing: Typing) -> Layout:
    if typing.of(x).kind is Kind.TOKENS:
        typing.fault(Problem.MIXES_TOKENS, node)
    return REPLICATED


_RULES: dict[Any, Callable[[Node, Node, Typing], Layout]] = {
    collectives.all_reduce: _all_reduce,
    collectives.reduce_scatter: _reduce_scatter,
    collectives.split_tokens: _split,
    collectives.gather_tokens: _gather,
    collectives.gather_features: _gather_features,
    gather_together: _gather_together,
    dispatch_tokens: experts.dispatch,
    combine_tokens: experts.combine,
    functional.all_reduce.default: _all_reduce,
    functional.reduce_scatter_tensor.default: _torch_reduce_scatter,
    functional.all_gather_into_tensor.default: _torch_gather,
    functional.broadcast.default: _broadcast,
    functional.all_reduce_coalesced.default: _all_reduce,
}
