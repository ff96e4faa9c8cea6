"""Rotary position embeddings, over all of a head's features or its first ones."""

import sys

from torch.fx import Node

from specfx.ir import ops
from specfx.ir.editing import insert_in_order
from specfx.ir.graph import aten, value_of
from specfx.ir.ops.definition import accumulation_dtype
from specfx.ir.patterns import Bindings, Call, Cast, Name, Pattern, rule, tensor, view
from specfx.ir.shapes import Features, features_of, is_last_dim, same_shape, width_of

_negated = Call(aten.neg.default, tensor("second"))
_swapped = Call(aten.cat.default, [_negated, tensor("first")], Name("dim"))
TELLTALE = _swapped | Call(aten.stack.default, [_negated, tensor("first")], Name("dim"))
REQUIREMENTS = (
    "the op is x * cos + cat(-x2, x1) * sin, for the two halves of a last dimension "
    "of fixed size or for its even and odd features, all in one dtype"
)

_whole = tensor("turned") * tensor("cos") + _swapped.named("swapped") * tensor("sin")


def _with_rest(whole: Pattern) -> Pattern:
    """The features that are not rotated may be joined on again."""
    return Call(aten.cat.default, [whole.named("rotated"), tensor("kept")], Name("join")) | whole


@rule(_with_rest(_whole))
def rope(node: Node, found: Bindings) -> Node | None:
    turned, result = found["turned"], value_of(node)
    width = width_of(turned)
    if not (
        width
        and width % 2 == 0
        and result.dtype.is_floating_point
        and is_last_dim(found["dim"], found["swapped"])
        and features_of(found["first"]) == Features(turned, 0, width // 2)
        and features_of(found["second"]) == Features(turned, width // 2, width)
        and width_of(found["cos"]) == width_of(found["sin"]) == width
        and all(value_of(found[name]).dtype == result.dtype for name in ("turned", "cos", "sin"))
        and same_shape(value_of(found.get("rotated", node)).shape, value_of(turned).shape)
    ):
        return None
    x = _whole_of(node, found, width)
    return x and insert_in_order(node, ops.rope, x, found["cos"], found["sin"])


def _whole_of(node: Node, found: Bindings, width: int) -> Node | None:
    """The tensor whose first `width` features are rotated, and whose others are kept."""
    turned: Node = found["turned"]
    if "kept" not in found:
        return turned
    kept = features_of(found["kept"])
    if (
        kept is not None
        and is_last_dim(found["join"], node)
        and (kept.start, kept.stop) == (width, width_of(kept.base))
        and (turned is kept.base or features_of(turned) == Features(kept.base, 0, width))
    ):
        return kept.base
    return None


def _angles(name: str) -> Pattern:
    """GLM keeps an angle for each pair, and doubles it with `repeat_interleave` in every layer."""
    column = Call(aten.unsqueeze.default, tensor(name), Name(f"{name}_dim"))
    twice = Call(aten.expand.default, column, Name(f"_{name}_sizes")).named(f"{name}_twice")
    copied = Call(aten.clone.default, twice, Name("_format"))
    return (view(copied, f"_{name}_flat") | tensor(name)).named(f"all_{name}")


def _interleaved(turned: Pattern) -> Pattern:
    turned = turned.named("turned")
    even, odd = (Call(aten.slice.Tensor, turned, Name("dim"), at, sys.maxsize, 2) for at in (0, 1))
    pairs = Call(aten.stack.default, [Call(aten.neg.default, odd), even], Name("stack_dim"))
    return turned * _angles("cos") + view(pairs.named("pairs"), "partners") * _angles("sin")


@rule(_with_rest(_interleaved(tensor("x"))) | Cast(_interleaved(Cast(tensor("x")))))
def interleaved_rope(node: Node, found: Bindings) -> Node | None:
    width, widens = width_of(found["turned"]), found["turned"] is not found["x"]
    if not (width and _is_interleaved(node, found, width)):
        return None
    x: Node | None = found["x"] if widens else _whole_of(node, found, width)
    angles = found["cos"], found["sin"]
    return x and insert_in_order(node, ops.interleaved_rope, x, *angles, width, widens)


def _is_interleaved(node: Node, found: Bindings, width: int) -> bool:
    dtype, turned = value_of(node).dtype, value_of(found["turned"])
    return (
        width % 2 == 0
        and dtype.is_floating_point
        and turned.dtype == (dtype if found["turned"] is found["x"] else accumulation_dtype(dtype))
        and all(value_of(found[name]).dtype == dtype for name in ("x", "cos", "sin"))
        and is_last_dim(found["dim"], found["turned"])
        and is_last_dim(found["stack_dim"], found["pairs"])
        and same_shape(value_of(found["partners"]).shape, turned.shape)
        and same_shape(value_of(found.get("rotated", node)).shape, turned.shape)
        and (width_of(found["cos"]) or 0) == width_of(found["sin"])
        and all(_spans(found, name, width) for name in ("cos", "sin"))
    )


def _spans(found: Bindings, name: str, width: int) -> bool:
    """Whether some angles are one for each feature, or one for each pair and then doubled."""
    shape, used = value_of(found[name]).shape, value_of(found[f"all_{name}"]).shape
    if twice := found.get(f"{name}_twice"):
        is_doubled = same_shape(value_of(twice).shape, (*shape, 2))
        if not (is_doubled and is_last_dim(found[f"{name}_dim"], twice)):
            return False
    return same_shape(used, (*shape[:-1], width))
