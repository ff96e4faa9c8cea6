"""Top-k and top-p masks that are spelled with a sort or a top k. Their ways with ties are kept."""

import math
import operator
import sys
from typing import Any

import torch
from torch.fx import Node

from specfx.ir import ops
from specfx.ir.editing import insert, insert_typed
from specfx.ir.graph import aten, name_of, value_of
from specfx.ir.patterns import Bindings, Call, Item, Name, Pattern, Rule, last_of_two, rule, tensor
from specfx.ir.sampling import TopK
from specfx.ir.shapes import have_shapes, is_contiguous, same_shape, same_size, same_type

_END = sys.maxsize
_logits = Name("logits", lambda node: getattr(value_of(node), "ndim", None) == 2)


def _is_constant(node: Any, number: Any) -> bool:
    if not isinstance(node, Node):
        return bool(node == number)
    if node.target in (aten.lift_fresh_copy.default, aten.scalar_tensor.default):
        return _is_constant(node.args[0], number)
    owner = node.graph.owning_module
    return node.op == "get_attr" and getattr(owner, str(node.target)).tolist() == number


def _constant(number: Any, name: str) -> Pattern:
    return Name(name, lambda node: _is_constant(node, number))


def _without(values: Pattern, is_cut: Pattern, name: str) -> Pattern:
    filler = _constant(-math.inf, f"{name}_filler")
    fills = (aten.masked_fill.Scalar, aten.masked_fill.Tensor)
    return (
        Call(fills, values, is_cut, filler)
        | Call(aten.where.self, is_cut, filler, values)
        | Call(aten.index_put.default, values, [is_cut], filler)
    )


def _columns(whole: Pattern, start: int, end: int, name: str) -> Pattern:
    return Call(aten.slice.Tensor, _all_rows(whole), last_of_two(name), start, end)


def _all_rows(whole: Pattern) -> Pattern:
    return Call(aten.slice.Tensor, whole, 0, 0, _END) | whole


def _written(whole: Pattern, write: Pattern) -> Pattern:
    return Call(aten.slice_scatter.default, whole, write, 0, 0, _END) | write


def _sparing(is_cut: Pattern, place: int) -> Pattern:
    """`is_cut[:, place] = False`, which keeps the best token."""
    rows, fills = _all_rows(is_cut), (aten.fill.Tensor, aten.fill.Scalar)
    cleared = Call(fills, tensor("_column"), _constant(0, "_false"))
    one = Call(aten.select_scatter.default, rows, cleared, last_of_two("spare"), place)
    run = Call(
        aten.slice_scatter.default, rows, cleared, last_of_two("spare"), place, place + 1 or _END
    )
    return _written(is_cut, one | run)


def _shifted(is_cut: Pattern) -> Pattern:
    """`is_cut[:, 1:] = is_cut[:, :-1].clone()`."""
    moved = Call(aten.clone.default, _columns(is_cut, 0, -1, "moved"))
    copied = Call(aten.copy.default, tensor("_overwritten"), moved)
    write = Call(
        aten.slice_scatter.default, _all_rows(is_cut), copied, last_of_two("shift"), 1, _END
    )
    return _written(is_cut, write)


def _sort(descending: bool) -> Pattern:
    plain = Call(aten.sort.default, _logits, last_of_two("sort"), descending)
    stable = Call(aten.sort.stable, _logits, Name("_stable"), last_of_two("sort"), descending)
    return (plain | stable).named("sort")


def _chances(ranked: Pattern) -> Pattern:
    return Call(aten._softmax.default, ranked, last_of_two("softmax"), False).named("chances")


def _sums(ranked: Pattern) -> Pattern:
    dtype = Name("_dtype", lambda dtype: dtype in (None, torch.float32, torch.float64))
    return Call(aten.cumsum.default, _chances(ranked), last_of_two("cumsum"), dtype)


def _unsorted(values: Pattern, sort: Pattern) -> Pattern:
    return Call(aten.scatter.src, tensor("blank"), last_of_two("scatter"), Item(sort, 1), values)


# From the worst token up: transformers' and vLLM's.
_ascending = _sort(descending=False)
_worst_first = Item(_ascending, 0)
_kth = Call(aten.gather.default, _worst_first, last_of_two("gather"), tensor("kth_place"))
_top_k_sorted = _without(_worst_first, Call(aten.lt.Tensor, _worst_first, _kth), "k")
_survivors = (_top_k_sorted | _worst_first).named("survivors")


def _in_tail(ranked: Pattern) -> Pattern:
    is_cut = Call((aten.le.Scalar, aten.le.Tensor), _sums(ranked), Name("tail"))
    return _sparing(is_cut.named("is_cut"), -1)


# From the best token down.
_descending = _sort(descending=True)
_best_first = Item(_descending, 0)
_EXCEEDS = (aten.gt.Scalar, aten.gt.Tensor)
_ahead = Call(aten.sub.Tensor, _sums(_best_first), _chances(_best_first))
_past_head = _sparing(
    _shifted(Call(_EXCEEDS, _sums(_best_first), Name("head")).named("is_cut")), 0
) | Call(_EXCEEDS, _ahead, Name("head"))

_best_k = Item(Call(aten.topk.default, _logits, Name("k"), last_of_two("topk")), 0)
_last_of_k = Call(aten.select.int, _all_rows(_best_k), last_of_two("select"), -1)
_kth_best = (
    Call(aten.unsqueeze.default, _last_of_k, last_of_two("unsqueeze"))
    | _columns(_best_k, -1, _END, "select")
    | Call(aten.index.Tensor, _all_rows(_best_k), [None, _constant([-1], "_place")])
)

_FILTER = (
    _without(_logits, Call(aten.lt.Tensor, _logits, _kth_best), "k")
    | _unsorted(_without(_survivors, _in_tail(_survivors), "p") | _top_k_sorted, _ascending)
    | _unsorted(_without(_best_first, _past_head, "p"), _descending)
    | _without(_logits, _unsorted(_in_tail(_worst_first), _ascending), "p")
    | _without(_logits, _unsorted(_past_head, _descending), "p")
)


def _comes_from_a_sort(node: Any) -> bool:
    """Directly, or through masks, casts and a softmax."""
    while node.target in (aten.masked_fill.Scalar, aten._to_copy.default, aten._softmax.default):
        node = node.args[0]
    sorts = (aten.sort.default, aten.sort.stable)
    is_sorted = node.target is operator.getitem and node.args[0].target in sorts
    return bool(is_sorted and node.args[1] == 0 and value_of(node).is_floating_point())


TELLTALE = Call(aten.cumsum.default, Name("_", _comes_from_a_sort), Name("_dim"), Name("_dtype"))
REQUIREMENTS = (
    "the op sorts [rows, vocabulary] logits of 32 or 64 bits, sets those that it cuts to -inf, "
    "and keeps at least one; on an NPU its top-k is a constant"
)


def plain_sampler(node: Node) -> Node | None:
    """`specfx.sample` and `specfx.filter_logits`, whose kernel this graph's lowering picks."""
    for op in (ops.filter_logits, ops.sample):
        if name_of(node) == ops.DEFINITIONS[op].name + ops.ON_KERNEL_SUFFIX:
            return insert(node, op, *node.args[:-1])
    return None


def filter_rule(top_k: TopK) -> Rule:
    @rule(_FILTER)
    def filter_logits(node: Node, found: Bindings) -> Node | None:
        has_kernel = top_k == "per row" or (top_k == "fixed" and "kth_place" not in found)
        return _as_op(node, found) if has_kernel and _keeps_its_meaning(node, found) else None

    return filter_logits


def _keeps_its_meaning(node: Node, found: Bindings) -> bool:
    logits = value_of(found["logits"])
    rows = logits.shape[0]

    def is_per_row(setting: Any) -> bool:
        shape = getattr(value_of(setting), "shape", ())
        return any(same_shape(shape, each) for each in ([], [1], [1, 1], [rows, 1]))

    return (
        logits.dtype.is_floating_point
        and same_type(node, found["logits"])
        and have_shapes(found, blank=logits.shape)
        and is_contiguous(node)
        and all(is_per_row(found[name]) for name in ("kth_place", "tail", "head") if name in found)
        # A gather does not broadcast, so with one index all rows would get the first one's cut.
        and ("kth_place" not in found or same_size(value_of(found["kth_place"]).shape[0], rows))
        # Sums in 16 bits are so coarse that they cut somewhere else.
        and ("chances" not in found or logits.dtype.itemsize >= 4)
    )


def _as_op(node: Node, found: Bindings) -> Node:
    logits = found["logits"]
    rows = insert(node, aten.sym_size.int, logits, 0)

    def column(setting: Any, dtype: torch.dtype) -> Node:
        like = value_of(logits)
        value, place = like.new_empty(like.shape[:1], dtype=dtype), {"device": like.device}
        if not isinstance(value_of(setting), torch.Tensor):
            arguments: Any = [rows], setting
            return insert_typed(node, value, aten.full.default, arguments, place | {"dtype": dtype})
        flat = insert(node, aten.reshape.default, setting, [-1])
        moved = value_of(flat).to(like.device, dtype)
        flat = insert_typed(node, moved, aten._to_copy.default, (flat,), place | {"dtype": dtype})
        return insert(node, aten.expand.default, flat, [rows])

    top_k = column(found.get("kth_place", found.get("k", 0)), torch.int64)
    if "kth_place" in found:
        top_k = insert(node, aten.rsub.Scalar, top_k, insert(node, aten.sym_size.int, logits, 1))
    one, zero = column(1.0, torch.float64), column(0.0, torch.float64)
    top_p = one
    if "tail" in found:
        top_p = insert(node, aten.sub.Tensor, one, column(found["tail"], torch.float64))
    elif "head" in found:  # these keep a token whose betters weigh exactly p, too
        top_p = insert(node, aten.nextafter.default, column(found["head"], torch.float64), one)
    top_p = insert(node, aten.clamp.default, top_p, 0.0, 1.0)
    return insert(node, ops.filter_logits, logits, one, top_k, top_p, zero, True, "tail" in found)
