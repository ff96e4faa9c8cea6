"""Linear layers whose weights are integers with scales, as torchao's weight-only ones are."""

from collections.abc import Callable, Iterable, Iterator, Set
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from specfx.ir import ops
from specfx.ir.editing import insert
from specfx.ir.graph import aten, base_of, static_int, value_of
from specfx.ir.patterns import Bindings, Call, Cast, Name, Pattern, Rule, maybe_cast, tensor
from specfx.ir.shapes import is_contiguous, same_shape

_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.alias.default)


def _under_views(node: Any) -> Iterator[Node]:
    """The node, and then each that it is a reshaping of. All have their elements in one order."""
    while isinstance(node, Node):
        yield node
        node = node.args[0] if node.target in _RESHAPES else None


class _Reshaped(Pattern):
    """`source` in any shape, found at the greatest depth."""

    def __init__(self, source: Pattern) -> None:
        self._source = source

    def match(self, subject: Any, bound: Bindings) -> Iterator[Bindings]:
        for node in reversed([*_under_views(subject)]):
            yield from self._source.match(node, bound)


def _int8(name: str) -> Pattern:
    return Name(name, lambda node: getattr(value_of(node), "dtype", None) == torch.int8)


def _times(weight: Pattern) -> Pattern:
    product = Call(aten.mm.default, tensor("rows"), weight)
    return (product | Call(aten.addmm.default, tensor("bias"), tensor("rows"), weight)).named("mm")


def _transposed(matrix: Pattern) -> Pattern:
    return Call(aten.t.default, matrix)


_scales, _codes = tensor("scales"), _int8("codes")
_integers = Cast(_transposed(_codes)) | _transposed(Cast(_codes))
_SCALED_AFTER = _Reshaped(_times(_integers)).named("sums") * (
    _Reshaped(maybe_cast(_scales)).named("factors")
)
_steps = Call(
    aten.sub.Tensor,
    Cast(_Reshaped(_codes)).named("grouped"),
    Cast(_Reshaped(_int8("zeros"))).named("offsets"),
)
_weight = maybe_cast(_Reshaped(_steps * _Reshaped(_scales).named("factors"))).named("weight")
_SCALED_BEFORE = _times(_transposed(_weight))
_INT4 = Call(
    "_weight_int4pack_mm_for_cpu", tensor("rows"), tensor("codes"), Name("group"), tensor("factors")
).named("mm")


def _shape(found: Bindings, name: str) -> tuple[Any, ...]:
    return tuple(map(static_int, value_of(found[name]).shape))


def _scaled_after(node: Node, found: Bindings) -> Node | None:
    (features, _), scales = _shape(found, "codes"), found["scales"]
    if "bias" in found or _shape(found, "factors") not in ((features,), (1,)):
        return None
    if _shape(found, "sums")[-1] != features or not is_contiguous(scales):
        return None
    column = insert(node, aten.view.default, scales, [-1, 1])
    column = insert(node, aten.expand.default, column, [features, 1])
    return insert(node, ops.widen_rows, found["codes"], column, None, value_of(node).dtype)


def _scaled_before(node: Node, found: Bindings) -> Node | None:
    """The groups must be runs of one feature's inputs."""
    shape, grouped = _shape(found, "codes"), _shape(found, "grouped")
    counts = shape[0], grouped[1] if len(grouped) == 3 else 1
    is_by_rows = (
        _shape(found, "weight") == shape
        and grouped[0] == shape[0]
        and len(grouped) in (2, 3)
        and _shape(found, "factors") == _shape(found, "offsets") == (*grouped[:-1], 1)
        and _shape(found, "scales") == _shape(found, "zeros") == counts
    )
    parts = found["codes"], found["scales"], found["zeros"], value_of(node).dtype
    return insert(node, ops.widen_rows, *parts) if is_by_rows else None


def _int4(node: Node, found: Bindings) -> Node | None:
    (features, half), width = _shape(found, "codes"), _int4pack_width()
    if not width or features % width or _shape(found, "factors")[0] * found["group"] != 2 * half:
        return None
    return insert(node, ops.widen_int4pack, found["codes"], found["factors"], width)


@cache
def _int4pack_width() -> int | None:
    with ThreadPoolExecutor(1) as pool:  # on this thread, every new tensor would be a fake one
        return pool.submit(_ask_aten).result()


def _ask_aten() -> int | None:
    """It lays such a weight out by the size of the processor's vectors."""
    codes = torch.arange(128 * 32, dtype=torch.int32, device="cpu").view(128, 32) ** 2 % 251 % 16
    packed, factors = aten._convert_weight_to_int4pack_for_cpu(codes, 1), codes.new_tensor([1, 8])
    factors = factors.float().expand(1, 128, 2)
    fits = (w for w in (32, 64) if (ops.widen_int4pack(packed, factors, w) == codes).all())
    return next(fits, None)


class _Spelling(NamedTuple):
    pattern: Pattern
    weight: Callable[[Node, Bindings], Node | None]


def _with_bias(product: Pattern) -> Pattern:
    return _Reshaped(_Reshaped(product).named("unbiased") + tensor("added")) | _Reshaped(product)


_SPELLINGS = [
    _Spelling(_with_bias(_SCALED_AFTER), _scaled_after),
    _Spelling(_with_bias(_SCALED_BEFORE), _scaled_before),
    _Spelling(_with_bias(_INT4), _int4),
]
_LAST = {*_RESHAPES, aten.add.Tensor, aten.mul.Tensor, aten.mm.default, aten.addmm.default}


def rule_for(weights: Iterable[Node]) -> Rule:
    """Kernels may round such a layer's inputs, so its codes must be one of the graph's weights."""
    kinds = ((node, getattr(value_of(node), "dtype", None)) for node in weights)
    return partial(_linear, {node for node, dtype in kinds if dtype in (torch.int8, torch.uint8)})


def _linear(weights: Set[Node], node: Node) -> Node | None:
    if not weights or (node.target not in _LAST and "int4pack" not in str(node.target)):
        return None
    for pattern, make_weight in _SPELLINGS:
        for found in pattern.matches(node):
            is_weight = base_of(found["codes"]) in weights
            if is_weight and (x := _input_of(node, found)) and (weight := make_weight(node, found)):
                return insert(node, ops.linear, x, weight, found.get("added", found.get("bias")))
    return None


def _input_of(node: Node, found: Bindings) -> Node | None:
    """The layer's input before it was flattened, if `node` is the result of one linear layer."""
    result, codes, rows = value_of(node), _shape(found, "codes"), value_of(found["rows"])
    biases = [name for name in ("bias", "added") if name in found]
    is_linear = (
        len(codes) == 2
        and None not in codes
        and result.dtype == rows.dtype
        and result.dtype.is_floating_point
        and _shape(found, "mm")[-1] == codes[0]
        and same_shape(result.shape[-1:], codes[:1])
        and len(biases) < 2
        and all(_shape(found, name) == codes[:1] for name in biases)
        and all(value_of(found[name]).dtype == result.dtype for name in biases)
        and ("added" not in found or _shape(found, "unbiased")[-1] == codes[0])
        and _serves_alone(found["mm"], node)
        and is_contiguous(node)
    )
    shape = *result.shape[:-1], rows.shape[-1]
    inputs = [x for x in _under_views(found["rows"]) if same_shape(value_of(x).shape, shape)]
    return inputs[-1] if is_linear and inputs else None


def _serves_alone(product: Node, result: Node) -> bool:
    """Otherwise the product would be computed once for each of its readers."""
    while product is not result and len(product.users) == 1:
        (product,) = product.users
    return product is result
