"""A mixture's experts: grouped matmuls over sorted rows, or a batched matmul for each choice."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from specfx.ir import ops
from specfx.ir.editing import insert
from specfx.ir.graph import aten, static_int, value_of
from specfx.ir.patterns import (
    Bindings,
    Call,
    Cast,
    Item,
    Name,
    Pattern,
    maybe_cast,
    rule,
    tensor,
    view,
)
from specfx.ir.shapes import Features, features_of, have_shapes, is_contiguous, same_shape, width_of
from specfx.passes.locality import before_reshapes
from specfx.passes.mixtures import GROUPED_MATMULS
from specfx.passes.recognise.mlp import GATED, activation_in

TELLTALE = Call(GROUPED_MATMULS, tensor("rows"), tensor("matrices"), tensor("offsets"))
REQUIREMENTS = (
    "the op is a weighted sum of gated MLPs without biases, whose gate and up projections are "
    "the halves of one stacked weight"
)

_x, _ids, _hidden = tensor("x"), tensor("ids"), tensor("hidden")
_weights, _flat_weights = tensor("weights"), tensor("flat_weights")


def _column(source: Pattern) -> Pattern:
    return Call(aten.unsqueeze.default, source, -1)


def _rows_at(source: Pattern, index: Pattern) -> Pattern:
    return Call(aten.index.Tensor, source, [index])


def _mixed(results: Pattern, weighted: Pattern) -> Pattern:
    """Models weigh each choice's result before they group the results by token, or after."""
    terms = view(results, "by_token") * _column(_weights) | view(weighted, "by_token")
    return maybe_cast(Call(aten.sum.dim_IntList, terms, [1]))


# The choices are sorted by expert. An id past the last expert sorts to the end, and is masked.
_sort = Call(aten.sort.default, _ids).named("sort")
_sorted_ids, _order = Item(_sort, 0), Item(_sort, 1)
_counts = Call(aten.histc.default, Cast(_sorted_ids), Name("experts"), 0, Name("last_expert"))
_offsets = Call(aten.cumsum.default, _counts, 0, torch.int32)
_is_absent = _column(Call(aten.ge.Scalar, _sorted_ids, Name("experts")))
_sorted_x = _rows_at(_x, Call(aten.floor_divide.default, _order, Name("top_k")))


def _masked(rows: Pattern) -> Pattern:
    return Call(aten.masked_fill.Scalar, rows, _is_absent, 0) | rows


def _grouped(rows: Pattern, name: str) -> Pattern:
    return _masked(Call(GROUPED_MATMULS, rows, tensor(name), _offsets))


def _unsorted(rows: Pattern) -> Pattern:
    counting = Call(aten.arange.default, Name("_count"), None, None, Name("_device"), Name("_pin"))
    inverse = Call(aten.index_put.default, tensor("_blank"), [_order], counting)
    scattered = Call(aten.index_copy.default, tensor("_blank"), 0, _order, rows)
    return scattered | _rows_at(rows, inverse)


_sorted_results = _grouped(_hidden, "down")
_sorted_weighted = _masked(_sorted_results * _column(_rows_at(_flat_weights, _order)))

# Each choice gets a copy of its token, and of its expert's weights.
_copies = Call(aten.expand.default, Call(aten.unsqueeze.default, _x, 1), Name("_copies"))
_repeated_x = view(Call(aten.clone.default, _copies, torch.contiguous_format), "_flat")


def _batched(rows: Pattern, name: str) -> Pattern:
    product = Call(aten.bmm.default, _rows_at(tensor(name), _ids), _column(rows))
    return Call(aten.squeeze.dim, product, -1)


_batched_results = _batched(_hidden, "down")


def _counts_every_expert(found: Bindings, experts: int, top_k: int) -> bool:
    counted = found["experts"], found["last_expert"], found["top_k"]
    return counted == (experts, experts - 1, top_k)


def _names_only_experts(found: Bindings, experts: int, top_k: int) -> bool:
    """Indexing wraps a negative id around and fails on a large one, where the op skips both."""
    ids = before_reshapes(found["ids"])
    clamped = Call(aten.clamp.default, tensor("_"), 0, experts - 1)
    scores = Name("_", lambda scores: width_of(scores) == experts)
    chosen = Item(Call(aten.topk.default, scores, top_k, -1, True, Name("_sorted")), 1)
    return (clamped | chosen).fits(ids)


# Each spelling, from the result back to the experts' hidden layer, and from there to the tokens.
_SORTED = _mixed(_unsorted(_sorted_results), _unsorted(_sorted_weighted))
_SORTED_PROJECTION = _grouped(_masked(_sorted_x), "gate_up")
_BATCHED = _mixed(_batched_results, _batched_results * _column(_flat_weights))
_BATCHED_PROJECTION = _batched(_repeated_x, "gate_up")


@rule(_SORTED | _BATCHED)
def moe_experts(node: Node, outer: Bindings) -> Node | None:
    projection = _SORTED_PROJECTION if "sort" in outer else _BATCHED_PROJECTION
    for activation, projected in _gatings(outer["hidden"]):
        for found in projection.match(projected, outer):
            if _is_mixture(node, found):
                return _as_op(node, found, activation)
    return None


def _gatings(hidden: Node) -> Iterator[tuple[str, Node]]:
    """An activation, and the value whose first half it gates the second with."""
    for found in GATED.matches(hidden):
        gate, up = features_of(found["gate"]), features_of(found["up"])
        if (
            gate is not None
            and (gate.start, 2 * gate.stop) == (0, width_of(gate.base))
            and up == Features(gate.base, gate.stop, 2 * gate.stop)
        ):
            yield activation_in(found), gate.base


def _is_mixture(node: Node, found: Bindings) -> bool:
    x, ids, gate_up, down, by_token = value_of(
        [found[name] for name in ("x", "ids", "gate_up", "down", "by_token")]
    )
    if (x.ndim, gate_up.ndim, down.ndim, by_token.ndim) != (2, 3, 3, 3):
        return False
    tokens, top_k, experts = x.shape[0], static_int(by_token.shape[1]), static_int(down.shape[0])
    if not (top_k and experts):
        return False
    flat = [tokens * top_k]
    holds = _counts_every_expert if "sort" in found else _names_only_experts
    return (
        have_shapes(found, ids=flat, flat_weights=flat, weights=[tokens, top_k])
        and same_shape([by_token.shape[0], gate_up.shape[0]], [tokens, experts])
        and value_of(node).dtype == x.dtype == gate_up.dtype == down.dtype
        and ids.dtype == torch.int64
        and is_contiguous(node)
        and holds(found, experts, top_k)
    )


def _as_op(node: Node, found: Bindings, activation: str) -> Node:
    shape = value_of(found["by_token"]).shape[:2]

    def by_token(choices: Node) -> Node:
        source = before_reshapes(choices)
        if same_shape(value_of(source).shape, shape):
            return source
        return insert(node, aten.reshape.default, choices, [-1, static_int(shape[1])])

    def as_stored(matrices: Node) -> Any:
        if "sort" not in found:  # only a grouped matmul takes them transposed
            return matrices
        for transposed in Call(aten.transpose.int, tensor("stored"), -2, -1).matches(matrices):
            return transposed["stored"]
        return insert(node, aten.transpose.int, matrices, -2, -1)

    choices = map(by_token, (found.get("weights") or found["flat_weights"], found["ids"]))
    stacked = map(as_stored, (found["gate_up"], found["down"]))
    experts = static_int(value_of(found["down"]).shape[0])
    return insert(node, ops.moe_experts, found["x"], *choices, *stacked, activation, 0, experts)
