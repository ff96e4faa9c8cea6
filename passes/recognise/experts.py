"""A mixture's experts: grouped matmuls over sorted rows, or a batched matmul for each choice."""

import sys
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
    last_of_two,
    maybe_cast,
    number,
    rule,
    tensor,
    view,
)
from specfx.ir.shapes import Features, features_of, have_shapes, is_contiguous, same_shape, width_of
from specfx.passes.locality import before_reshapes
from specfx.passes.mixtures import GROUPED_MATMULS
from specfx.passes.recognise.mlp import ACTIVATED, GATED, activation_in

TELLTALE = Call(GROUPED_MATMULS, tensor("rows"), tensor("matrices"), tensor("offsets"))
REQUIREMENTS = (
    "the op is a weighted sum of MLPs, whose gate and up projections, if they have both, are the "
    "halves of one stacked weight or its even and odd features, clamped as GPT-OSS does"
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


def _biased(product: Pattern, name: str, ids: Pattern) -> Pattern:
    return product + _rows_at(tensor(f"{name}_bias"), ids) | product


def _grouped(rows: Pattern, name: str) -> Pattern:
    return _masked(_biased(Call(GROUPED_MATMULS, rows, tensor(name), _offsets), name, _sorted_ids))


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
    row = Call(aten.unsqueeze.default, rows, 1)
    transposed = Call(
        aten.bmm.default, row, _rows_at(tensor(name), _ids).named(f"{name}_by_inputs")
    )
    return _biased(
        Call(aten.squeeze.dim, product, -1) | Call(aten.squeeze.dim, transposed, 1), name, _ids
    )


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
    for gating, projected in _gatings(outer["hidden"]):
        for found in projection.match(projected, outer):
            if _is_mixture(node, found):
                return _as_op(node, found, *gating)
    return None


_even, _odd = (
    Call(aten.slice.Tensor, tensor("pairs"), last_of_two("pairs"), at, sys.maxsize, 2)
    for at in (0, 1)
)
_gate = Call(aten.clamp.default, _even, None, number("limit"))
_up = Call(aten.clamp.default, _odd, number("least"), number("limit"))
_CLAMPED = (_up + 1) * (_gate * Call(aten.sigmoid.default, _gate * number("sharpness")))


def _gatings(hidden: Node) -> Iterator[tuple[tuple[Any, ...], Node]]:
    """An activation with a gating and its numbers, and the projection that they are applied to."""
    for found in GATED.matches(hidden):
        gate, up = features_of(found["gate"]), features_of(found["up"])
        if (
            gate is not None
            and (gate.start, 2 * gate.stop) == (0, width_of(gate.base))
            and up == Features(gate.base, gate.stop, 2 * gate.stop)
        ):
            yield (activation_in(found), "halves"), gate.base
    for found in ACTIVATED.matches(hidden):
        yield (activation_in(found), "none"), found["gate"]
    for found in _CLAMPED.matches(hidden):
        if found["least"] == -found["limit"] < 0 and (width_of(found["pairs"]) or 1) % 2 == 0:
            numbers = float(found["limit"]), float(found["sharpness"])
            yield ("silu", "clamped", *numbers), found["pairs"]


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
        and all(value_of(bias).dtype == x.dtype for bias in _biases(found) if bias)
        and all(same_shape(value_of(bias).shape[:-1], [experts]) for bias in _biases(found) if bias)
        and ids.dtype == torch.int64
        and is_contiguous(node)
        and holds(found, experts, top_k)
    )


def _biases(found: Bindings) -> list[Node | None]:
    return [found.get(f"{name}_bias") for name in ("gate_up", "down")]


def _as_op(node: Node, found: Bindings, activation: str, *gating: Any) -> Node:
    shape = value_of(found["by_token"]).shape[:2]

    def by_token(choices: Node) -> Node:
        source = before_reshapes(choices)
        if same_shape(value_of(source).shape, shape):
            return source
        return insert(node, aten.reshape.default, choices, [-1, static_int(shape[1])])

    def as_stored(name: str) -> Any:
        matrices = found[name]
        if "sort" not in found and f"{name}_by_inputs" not in found:
            return matrices
        for transposed in Call(aten.transpose.int, tensor("stored"), -2, -1).matches(matrices):
            return transposed["stored"]
        return insert(node, aten.transpose.int, matrices, -2, -1)

    choices = map(by_token, (found.get("weights") or found["flat_weights"], found["ids"]))
    stacked = map(as_stored, ("gate_up", "down"))
    experts = static_int(value_of(found["down"]).shape[0])
    operands = found["x"], *choices, *stacked, activation, 0, experts
    is_plain = gating == ("halves",) and not any(_biases(found))
    return insert(
        node, ops.moe_experts, *operands, *(() if is_plain else (*_biases(found), *gating))
    )
