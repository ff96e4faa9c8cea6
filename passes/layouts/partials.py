"""Where partial values come from, and what may be done with one before it is summed."""

from collections.abc import Callable
from typing import Any

from torch.fx import Node

from specfx.ir import ops
from specfx.ir.graph import (
    arguments_of,
    aten,
    base_of,
    is_plain_view,
    packet_of,
    tensors_among,
    value_of,
)
from specfx.ir.layouts import PARTIAL, REPLICATED, UNKNOWN, VARYING, Kind, Layout
from specfx.ir.patterns import Name, scaled
from specfx.passes.layouts import experts
from specfx.passes.layouts.faults import Problem
from specfx.passes.layouts.state import Typing
from specfx.passes.locality import is_uniform

_LINEAR = (
    *(aten.clone, aten._to_copy, aten.neg, aten.constant_pad_nd, aten.reshape, aten.squeeze),
    *(aten.sum, aten.mean, aten.cumsum, aten.flip, aten.roll, aten.repeat, aten.unbind),
    *(aten.index, aten.index_select, aten.gather, aten.masked_fill, aten.as_strided),
    *(aten.bmm, aten.mm, aten.mv, aten.copy_, aten.tril, aten.triu),
)
# Their result holds the elements of several operands, or sums of them.
_MERGES = (
    *(aten.add, aten.sub, aten.cat, aten.stack, aten.where, aten.index_put, aten.index_copy),
    *(aten.index_add, aten.scatter, aten.scatter_add, aten.slice_scatter, aten.select_scatter),
)
_NEED_WHOLE = (
    *(op for op, definition in ops.DEFINITIONS.items() if definition.needs_whole),
    *(aten.native_layer_norm.default, aten._softmax.default, aten._log_softmax.default),
    *(aten.argmax.default, aten.topk.default),
)


def layout_of(node: Node, typing: Typing) -> Layout | None:
    """None if the node has nothing to do with partial values or sliced weights."""
    layouts = typing.of_inputs(node)
    if node.target is ops.linear:
        return _linear(node, typing)
    if node.target is ops.moe_experts and PARTIAL not in layouts:
        return experts.partial_result(node, typing)
    if node.target is aten.bmm.default and _is_sliced_einsum(node, typing):
        return PARTIAL
    if PARTIAL not in layouts:
        return _sliced_weight(node, layouts[0]) if layouts else None
    packet = packet_of(node)
    if rule := _RULES.get(packet):
        return rule(node, typing)
    if is_plain_view(node) or packet in _LINEAR:
        return PARTIAL
    needs_whole = node.target in _NEED_WHOLE or "attention" in str(packet)
    if node.target in ops.DEFINITIONS and not needs_whole and PARTIAL not in layouts[1:]:
        return PARTIAL
    # Other work may be meant, as when a partial value is quantised for its journey. Another
    # library's op may even be the sum.
    is_known = node.target in ops.DEFINITIONS or getattr(node.target, "namespace", None) == "aten"
    if needs_whole or is_known:
        typing.fault(Problem.PARTIAL_AS_WHOLE, node, certain=needs_whole)
    return UNKNOWN


def _is_sliced_einsum(node: Node, typing: Typing) -> bool:
    x, weight = node.all_input_nodes[0], node.all_input_nodes[-1]
    both_vary = typing.of(x).kind is typing.of(weight).kind is Kind.VARYING
    is_weight = base_of(weight).op == "placeholder" and value_of(base_of(weight)).ndim == 2
    return typing.ranks_compared and both_vary and is_weight


def _sliced_weight(node: Node, weight: Layout) -> Layout | None:
    if weight.kind is not Kind.VARYING or weight.dim is None:
        return None
    if node.target is aten.t.default and value_of(node).ndim == 2:
        return Layout(Kind.VARYING, 1 - weight.dim)
    copies = aten._to_copy.default, aten.alias.default, aten.detach.default
    keeps_dims = ops.widen, ops.widen_rows, *copies
    return weight if node.target in keeps_dims else None


def _linear(node: Node, typing: Typing) -> Layout | None:
    given = arguments_of(node)
    x, weight, bias = (typing.of(given[name]) for name in ("x", "weight", "bias"))
    if x == PARTIAL and weight.kind is Kind.VARYING:
        typing.fault(Problem.PARTIAL_AS_WHOLE, node)
        return VARYING
    # A weight that merely differs may be sliced either way; its input tells which.
    contracts_slices = weight.dim == 1 or (
        typing.ranks_compared and weight == VARYING and x.kind is Kind.VARYING
    )
    if not contracts_slices and (x, weight) != (PARTIAL, REPLICATED):
        return None
    if bias == REPLICATED:
        _check_term(node, given["bias"], typing)
    return PARTIAL


def is_share(term: Node, typing: Typing) -> bool:
    """Whether a replicated value is meant to be summed: zeros, or divided by the group size."""
    term = base_of(term)
    return is_uniform(term) or scaled(Name("_"), 1 / typing.group.size).fits(term)


def _check_term(node: Node, term: Any, typing: Typing) -> None:
    # Adding on one rank only is right, and one rank's graph does not show that.
    if isinstance(term, Node) and not is_share(term, typing) and not typing.depends_on_rank(node):
        typing.fault(Problem.ADDS_TO_PARTIAL, node, certain=False)


def _merge(node: Node, typing: Typing) -> Layout:
    for term in tensors_among(node.args):
        value = value_of(term)
        is_term = value.is_floating_point() and (value.ndim or term.op == "placeholder")
        if is_term and typing.of(term) == REPLICATED:
            _check_term(node, term, typing)
    return PARTIAL


def _scale(node: Node, typing: Typing) -> Layout:
    left, right = map(typing.of, node.args[:2])
    if right == PARTIAL and (packet_of(node) is aten.div or left == PARTIAL):
        typing.fault(Problem.PARTIAL_AS_WHOLE, node, certain=False)
        return UNKNOWN
    return PARTIAL


_RULES: dict[Any, Callable[[Node, Typing], Layout]] = {
    **dict.fromkeys(_MERGES, _merge),
    aten.mul: _scale,
    aten.div: _scale,
    aten.copy: lambda node, typing: typing.of(node.args[1]),
}
