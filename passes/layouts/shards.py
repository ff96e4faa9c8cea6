"""The rules for ops that take a shard of the tokens."""

import operator
from dataclasses import replace

from torch.fx import Node

from specfx.ir.graph import (
    SPLITS,
    arguments_of,
    aten,
    base_of,
    downstream,
    is_plain_view,
    static_int,
    tensors_among,
    value_of,
)
from specfx.ir.layouts import REPLICATED, UNKNOWN, VARYING, Kind, Layout
from specfx.ir.shapes import first_result, same_size
from specfx.passes.layouts.axes import follow_tokens
from specfx.passes.layouts.faults import Problem
from specfx.passes.layouts.padding import split_of
from specfx.passes.layouts.state import Typing
from specfx.passes.locality import MATMULS, is_reshape, is_uniform, locality_of

_COPIES = (aten.clone.default, aten.copy.default, aten.cat.default, aten.constant_pad_nd.default)
_PICKS = (aten.select.int, aten.unbind.int)
_CUTS = (aten.slice.Tensor, *SPLITS, *_PICKS)
_WRITES = (aten.slice_scatter.default, aten.index_put.default, aten.index_copy.default)


def layout_of(node: Node, typing: Typing) -> Layout:
    shards = {n: typing.of(n) for n in node.all_input_nodes if typing.of(n).kind is Kind.TOKENS}
    shard = next(iter(shards.values()))
    if node.target is aten.copy_.default or _pads_by_hand(node, typing):
        return shard
    if node.target is aten.copy.default and node.args[1] not in shards:
        return typing.of(node.args[1])

    axis = follow_tokens(node, {source: layout.dim or 0 for source, layout in shards.items()})
    if node.target in _WRITES and (isinstance(axis, Problem) or node.args[0] not in shards):
        into_input = typing.of(base_of(node.all_input_nodes[0])) == REPLICATED
        problem = Problem.OVERWRITES_INPUT if into_input else Problem.PADDING_ESCAPES
        typing.fault(problem, node, certain=False)
        return UNKNOWN
    if isinstance(axis, Problem):
        typing.fault(axis, node, certain=axis is not Problem.NO_RULE)
        return UNKNOWN
    if typing.depends_on_rank(node):
        typing.fault(Problem.PER_RANK_WEIGHT, node)
    if len({layout.split.example for layout in shards.values() if layout.split}) > 1:
        typing.fault(Problem.WHOLE_MEETS_SHARD, node)
    if not is_reshape(node):
        _check_other_inputs(node, shards, typing)
    return replace(shard, dim=axis)


def _pads_by_hand(node: Node, typing: Typing) -> bool:
    """Whether it only fills up a rank's slice, as a hand-written split does."""
    others = [n for n in tensors_among(node.args) if typing.of(n).kind is not Kind.TOKENS]
    if node.target is aten.constant_pad_nd.default:
        return typing.ranks_compared and all(n == 0 for n in arguments_of(node)["pad"][0::2])
    fills = node.target in (aten.cat.default, aten.slice_scatter.default)
    return typing.ranks_compared and fills and bool(others) and all(map(is_uniform, others))


def _check_other_inputs(node: Node, shards: dict[Node, Layout], typing: Typing) -> None:
    locality = locality_of(node)
    operands = locality.operands if locality else tensors_among(node.args)
    shard, layout = next(iter(shards.items()))
    axis = (layout.dim or 0) - value_of(shard).ndim
    for other in [*operands, *(locality.weights if locality else [])]:
        kind, shape = typing.of(other).kind, value_of(other).shape
        per_token = other in operands and len(shape) >= -axis and not same_size(shape[axis], 1)
        if kind is Kind.TOKENS or is_uniform(other):
            continue
        if kind is Kind.PARTIAL:
            typing.fault(Problem.PARTIAL_AS_WHOLE, node)
        elif per_token and kind is Kind.REPLICATED:
            typing.fault(Problem.WHOLE_MEETS_SHARD, node)
        elif per_token:  # it may be a shard that the caller made
            if not typing.ranks_compared:
                typing.fault(Problem.WHOLE_MEETS_SHARD, node, certain=False)
        elif kind is Kind.VARYING:
            typing.fault(Problem.PER_RANK_WEIGHT, node)
        elif kind is Kind.UNKNOWN:
            typing.fault(Problem.UNDECLARED, node, False, typing.of(other).unknowns)


def chosen_by_rank(node: Node, typing: Typing) -> Layout:
    """The layout of an op on replicated values whose constants differ between ranks."""
    cut = node.all_input_nodes[0] if node.target is operator.getitem else node
    if cut.target not in _CUTS:
        return VARYING
    source = cut.all_input_nodes[0]
    shape = value_of(source).shape
    dim = arguments_of(cut)["dim"] % len(shape)
    picks = cut.target in _PICKS  # from tokens that were viewed as [ranks, rows]
    rows = dim + picks
    is_features = rows >= len(shape) - 1 or static_int(shape[rows]) is not None
    if is_features or _is_weight(node):
        return VARYING if picks else Layout(Kind.VARYING, dim)
    if base_of(source).op == "placeholder" and any(u.target not in _COPIES for u in node.users):
        typing.fault(Problem.SPLIT_ALIASES, node)
    whole = source.all_input_nodes[0] if picks and is_reshape(source) else source
    return Layout(Kind.TOKENS, dim, split_of(whole, dim, typing))


def _is_weight(node: Node) -> bool:
    def is_matrix(view: Node) -> bool:
        return bool(first_result(view).ndim == 2)

    views = downstream(node, lambda user: is_plain_view(user) and is_matrix(user))
    return is_matrix(node) and any(
        user.target in MATMULS and view in user.args[1:] for view in views for user in view.users
    )
