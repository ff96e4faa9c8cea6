"""RMSNorm and LayerNorm, alone and after a residual add."""

import operator
from typing import Any

import torch
from torch.fx import Node

from specfx.ir import ops
from specfx.ir.editing import insert, insert_in_order, replace
from specfx.ir.graph import aten, value_of
from specfx.ir.ops.definition import DTYPES, accumulation_dtype
from specfx.ir.patterns import (
    Bindings,
    Call,
    Cast,
    Item,
    Name,
    Pattern,
    maybe_cast,
    number,
    rule,
    tensor,
)
from specfx.ir.shapes import have_shapes, is_contiguous, is_last_dim, same_shape, same_type

_ROOTS = (aten.rsqrt.default, aten.sqrt.default)
_any_mean = Call(aten.mean.dim, Name("_"), Name("dims"), Name("keep"))
_any_sum = _any_mean + Name("eps") | Call(aten.add.Tensor, _any_mean, Name("eps"), Name("alpha"))
TELLTALE = Call(_ROOTS, _any_sum | _any_mean)
REQUIREMENTS = (
    "the op is x * rsqrt(mean(x**2, -1) + eps), of x or of x - mean(x, -1), with a constant eps, "
    "computed in float32 (in float64 for a float64 input)"
)


def _normalised(x: Pattern, squared: Pattern, squared_by: Pattern) -> Pattern:
    """`x` over the root of a mean square. The three may each have a cast of their own."""
    square = Call(aten.pow.Tensor_Scalar, squared, 2) | squared * squared_by
    variance = Call(aten.mean.dim, square, [Name("dim")], True) + number("eps")
    quotient = Call(aten.div.Tensor, x, Call(aten.sqrt.default, variance))
    inverse = Call(aten.rsqrt.default, variance) | Call(aten.pow.Tensor_Scalar, variance, -0.5)
    return x * inverse | quotient


_wide, _weight = maybe_cast(tensor("x")), tensor("weight")
_normed = _normalised(*map(_wide.named, ("scaled", "squared", "squared_by")))
_scale = maybe_cast(_weight).named("shifted") + number("offset") | Cast(_weight).named("widened")
_RMS_NORM = (
    _weight * Cast(_normed).named("rounded")  # Llama
    | maybe_cast((_normed * (_scale | _weight)).named("product"))  # Gemma, nn.RMSNorm
    | maybe_cast(_normed)
)


@rule(_RMS_NORM)
def rms_norm(node: Node, found: Bindings) -> Node | None:
    if not _is_rms_norm(node, found):
        return None
    scalars = float(found["eps"]), float(found.get("offset", 0)), "rounded" in found
    return insert_in_order(node, ops.rms_norm, found["x"], found.get("weight"), *scalars)


def _is_rms_norm(node: Node, found: Bindings) -> bool:
    x, weight = value_of((found["x"], found.get("weight")))
    wide_steps = ("squared", "squared_by", "scaled", "shifted", "widened", "product")
    return (
        x.dtype.is_floating_point
        and x.ndim > 0
        and is_last_dim(found["dim"], found["x"])
        and value_of(node).dtype == x.dtype
        and have_shapes(found, weight=x.shape[-1:])
        and ("rounded" not in found or value_of(found["rounded"]).dtype == weight.dtype == x.dtype)
        and all(
            value_of(found[step]).dtype == accumulation_dtype(x.dtype)
            for step in wide_steps
            if step in found
        )
        and not _narrows_float64(found["x"])
    )


_fused = Call(
    aten._fused_rms_norm.default, tensor("x"), [Name("_width")], Name("weight"), Name("eps")
)


@rule(Item(_fused.named("call"), 0))
def fused_rms_norm(node: Node, found: Bindings) -> Node | None:
    """What `nn.RMSNorm` is traced to on a GPU. The call's other result is the inverse root."""
    x, weight, eps = (found[name] for name in ("x", "weight", "eps"))
    if len(found["call"].users) > 1 or isinstance(eps, Node):
        return None
    if eps is None:
        eps = torch.finfo(accumulation_dtype(value_of(x).dtype)).eps
    return insert_in_order(node, ops.rms_norm, x, weight, float(eps), 0.0, False)


def _narrows_float64(x: Node) -> bool:
    # A kernel would add in another order, and float32's rounding would show in a float64 result.
    casts = Cast(tensor("source")).matches(x)
    return any(value_of(found["source"]).dtype == torch.float64 for found in casts)


_input = _wide.named("wide")
_centred = Call(aten.sub.Tensor, _input, Call(aten.mean.dim, _input, [Name("dim")], True))
_standard = _normalised(_centred, _centred, _centred)
_weighted = _standard * maybe_cast(_weight).named("factor")
_affine = _weighted + maybe_cast(tensor("bias")).named("shift") | _weighted | _standard
_native = Call(
    aten.native_layer_norm.default,
    *(tensor("x"), [Name("_width")], Name("weight"), Name("bias"), number("eps")),
)
_LAYER_NORM = Item(_native.named("call"), 0) | maybe_cast(_affine.named("affine"))  # Cohere


@rule(_LAYER_NORM)
def layer_norm(node: Node, found: Bindings) -> Node | None:
    operands = found["x"], found.get("weight"), found.get("bias"), float(found["eps"])
    return insert_in_order(node, ops.layer_norm, *operands) if _is_layer_norm(node, found) else None


def _is_layer_norm(node: Node, found: Bindings) -> bool:
    x = value_of(found["x"])
    vectors = value_of([found[name] for name in ("weight", "bias") if found.get(name)])
    if not (x.dtype in (*DTYPES, torch.float64) and x.ndim and value_of(node).dtype == x.dtype):
        return False
    if not all(v.dtype == x.dtype and same_shape(v.shape, x.shape[-1:]) for v in vectors):
        return False
    if "call" in found:  # whose other results are the mean and the deviation
        return len(found["call"].users) == 1
    wide = accumulation_dtype(x.dtype)
    steps = ("wide", "affine", "factor", "shift")
    dtypes = {name: value_of(found.get(name, node)).dtype for name in steps}
    return (
        dtypes["wide"] == dtypes["affine"] == wide
        and {dtypes["factor"], dtypes["shift"]} <= {x.dtype, wide}
        and is_last_dim(found["dim"], found["x"])
        and not _narrows_float64(found["x"])
    )


_AFTER_ADD: dict[Any, Any] = {ops.rms_norm: ops.add_rms_norm, ops.layer_norm: ops.add_layer_norm}


def add_norm(node: Node) -> Node | None:
    if node.target not in _AFTER_ADD:
        return None
    total, *vectors = node.all_input_nodes
    for found in Call(aten.add.Tensor, tensor("x"), tensor("residual")).matches(total):
        terms, first_user = (found["x"], found["residual"]), min(total.users)
        if (
            all(same_type(term, total) for term in terms)
            and is_contiguous(total)
            and all(vector < first_user for vector in vectors)
            and total not in node.args[1:]
        ):
            fused = insert(first_user, _AFTER_ADD[node.target], *terms, *node.args[1:], like=node)
            replace(total, insert(first_user, operator.getitem, fused, 1, like=total))
            return insert(node, operator.getitem, fused, 0)
    return None
