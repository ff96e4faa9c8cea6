"""The choice of each token's experts and their weights, from the router's logits."""

import math
import operator

import torch
from torch.fx import Node

from specfx.ir import ops
from specfx.ir.editing import insert, replace
from specfx.ir.graph import arguments_of, aten, downstream, static_int, value_of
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
from specfx.ir.shapes import have_shapes, is_contiguous, width_of
from specfx.passes.locality import is_pointwise, is_reshape
from specfx.passes.recognise.mlp import feeds_only


def _reaches_experts(node: Node) -> bool:
    """Sampling spells its top-k in the same way, and is no business of this rule."""
    layers = node.graph.find_nodes(op="call_function", target=ops.moe_experts, sort=False)
    ids = {arguments_of(layer)["ids"] for layer in layers}
    reached = downstream(node, lambda user: is_pointwise(user) or is_reshape(user))
    return bool(ids) and not ids.isdisjoint(reached)


def _top(scores: Pattern, count: Pattern | int, name: str, dim: Pattern | int) -> Pattern:
    return Call(aten.topk.default, scores, count, dim, True, Name(f"{name}_sorted")).named(name)


_any_top = Call(aten.topk.default, *map(Name, ("scores", "top_k", "dim", "largest", "sorted")))
TELLTALE = Item(_any_top, 1) & Name("ids", _reaches_experts)
REQUIREMENTS = (
    "the op takes the top k of a softmax or a sigmoid in float32, or a softmax of the top k"
)

_logits = maybe_cast(tensor("logits")).named("wide")
_scores = (
    Call(aten._softmax.default, _logits, last_of_two("softmax"), False).named("softmax")
    | Call(aten.sigmoid.default, _logits).named("sigmoid")
).named("scores")
_merits = (_scores + tensor("bias") | _scores).named("merits")

# DeepSeek-V3 closes all but the groups whose two best experts are best.
_best_pairs = Item(_top(view(_merits, "grouped"), 2, "pairs", -1), 0)
_group_merits = Call(aten.sum.dim_IntList, _best_pairs, [-1])
_best_groups = Item(_top(_group_merits, number("top_groups"), "groups", last_of_two("groups")), 1)
_zeros = Call(aten.zeros_like.default, _group_merits, None, None, None, Name("_pin"))
_is_open = Call(aten.scatter.value, _zeros, last_of_two("scatter"), _best_groups, 1)
_copies = Call(aten.expand.default, Call(aten.unsqueeze.default, _is_open, -1), Name("_copies"))
_spread = view(Call(aten.clone.default, _copies, torch.contiguous_format) | _copies, "spread")
_is_closed = Call(aten.bitwise_not.default, Cast(_spread))
_open_merits = Call(aten.masked_fill.Scalar, _merits, _is_closed, -math.inf)


def _choice(scores: Pattern) -> Pattern:
    return _top(scores, number("top_k"), "choice", last_of_two("choice"))


_chosen_ids = Item(_choice(_open_merits | _merits), 1)
_late_scores = Call(aten._softmax.default, Item(_choice(_logits), 0), last_of_two("softmax"), False)
_chosen = (
    Item(_choice(_scores), 0)
    | Call(aten.gather.default, _scores, last_of_two("gather"), _chosen_ids)
    | _late_scores.named("chosen_softmax")
).named("chosen")
_total = Call(aten.sum.dim_IntList, _chosen, [last_of_two("sum")], True)
_normed = Call(aten.div.Tensor, _chosen, _total + number("eps") | _total).named("normed") | _chosen


@rule(maybe_cast(_normed * number("scale") | _normed))
def moe_route(node: Node, found: Bindings) -> Node | None:
    choice = found["choice"]
    indices = [item for item in choice.users if item.args[1] == 1]
    if not (any(map(_reaches_experts, indices)) and _is_routing(node, found)):
        return None
    scoring = next(name for name in ops.SCORINGS if name in found)
    choosing = (
        found.get("bias"),
        scoring,
        found["top_k"],
        _groups(found),
        found.get("top_groups", 1),
    )
    norm_eps = float(found.get("eps", 0)) if "normed" in found else None
    weighing = norm_eps, float(found.get("scale", 1)), value_of(node).dtype
    routed = insert(choice, ops.moe_route, found["logits"], *choosing, *weighing)
    weights, ids = (insert(choice, operator.getitem, routed, place) for place in (0, 1))
    for item in indices:
        replace(item, ids)
    return weights


def _groups(found: Bindings) -> int | None:
    return static_int(value_of(found["grouped"]).shape[1]) if "grouped" in found else 1


def _rounds_once(node: Node, found: Bindings) -> bool:
    """A softmax of 16 bits works in float32 too, and nothing here follows it or is cast."""
    is_narrow = value_of(node).dtype.itemsize == 2 and found["wide"] is found["logits"]
    return is_narrow and node is found.get("chosen_softmax")


def _is_routing(node: Node, found: Bindings) -> bool:
    logits, wide, bias = value_of([found.get(name) for name in ("logits", "wide", "bias")])
    experts, groups = width_of(found["logits"]), _groups(found)
    if not (logits.ndim == 2 and logits.dtype.is_floating_point and experts and groups):
        return False
    values = [item for item in found["choice"].users if item.args[1] == 0]
    by_group = [logits.shape[0], groups, experts // groups]
    return (
        have_shapes(found, bias=[experts], grouped=by_group, spread=logits.shape)
        and (wide.dtype == torch.float32 or _rounds_once(node, found))
        and (bias is None or bias.dtype == wide.dtype)
        and value_of(node).dtype.is_floating_point
        and is_contiguous(node)
        # The op sorts, so no value that stays behind may be in an unsorted top k's order.
        and (found["choice_sorted"] or all(feeds_only(item, node) for item in values))
    )
