"""Which dimensions an op works across. Along all others, each position is computed by itself."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch.fx import Graph, Node

from specfx.ir import ops
from specfx.ir.graph import (
    SPLITS,
    arguments_of,
    aten,
    mutates,
    name_of,
    operands_of,
    packet_of,
    schema_of,
    tensors_among,
    value_of,
)
from specfx.ir.shapes import from_the_end, same_shape, same_size

DECLARED = "specfx_locality"  # in a node's meta: how many of its first arguments are rows


@dataclass(frozen=True)
class Locality:
    """`operands` broadcast against each other. `dims` count from their end, so are negative."""

    operands: list[Node]
    dims: list[int] = field(default_factory=list)
    weights: list[Node] = field(default_factory=list)
    # False if padding could make it raise or work, or flattening the tokens would change it.
    takes_any_rows: bool = True

    @property
    def ndim(self) -> int:
        return max(int(value_of(operand).ndim) for operand in self.operands)


def _pointwise(node: Node) -> Locality:
    may_raise = packet_of(node) in _DIVISIONS and not value_of(node).is_floating_point()
    return Locality(tensors_among((node.args, node.kwargs)), takes_any_rows=not may_raise)


def _as_defined(node: Node) -> Locality | None:
    definition = ops.DEFINITIONS[node.target]
    if not definition.rows:
        return None
    others = (name for name in definition.formals if name not in definition.rows)
    rows, weights = (tensors_among(operands_of(node, each)) for each in (definition.rows, others))
    return Locality(rows, [*definition.across], weights, definition.takes_any_rows)


def _norm(node: Node) -> Locality:
    dims = list(range(-len(arguments_of(node)["normalized_shape"]), 0))
    return Locality(tensors_among(node.args[0]), dims, tensors_among(node.args[1:]))


def _along_dim(node: Node) -> Locality:
    operands, dims = tensors_among(node.args[0]), arguments_of(node)["dim"]
    ndim = max(1, *(value_of(operand).ndim for operand in operands))
    dims = [dims] if isinstance(dims, int) else dims or range(ndim)
    return Locality(operands, from_the_end(dims, ndim))


def _pad(node: Node) -> Locality:
    amounts = value_of(node.args[1])
    dims = {-1 - place // 2 for place, amount in enumerate(amounts) if not same_size(amount, 0)}
    return Locality(tensors_among(node.args[0]), sorted(dims))


def _embedding(node: Node) -> Locality:
    weight, indices = tensors_among(node.args[:2])
    return Locality([indices], weights=[weight], takes_any_rows=False)


def _batched_product(node: Node) -> Locality:
    left, right = tensors_among(node.args[:2])
    if value_of(right).ndim == 1 or same_size(value_of(right).shape[0], 1):  # as einsum spells it
        return Locality([left], [-1], [right], takes_any_rows=False)
    return Locality([left, right], [-2, -1], takes_any_rows=False)


def _rearranges(
    dims_of: Callable[[dict[str, Any]], Any], operands: int = 1
) -> Callable[[Node], Locality]:
    """An op that moves elements along some dimensions. Further tensors are its indices."""

    def rule(node: Node) -> Locality:
        tensors = tensors_among(node.args)
        ndim = value_of(tensors[0]).ndim
        dims = from_the_end(dims_of(arguments_of(node)) or range(ndim), ndim)
        return Locality(tensors[:operands], dims, tensors[operands:], takes_any_rows=False)

    return rule


def _slice_scatter(node: Node) -> Locality:
    operands, ndim = tensors_among(node.args[:2]), value_of(node).ndim
    is_whole = same_shape(*(value.shape for value in value_of(operands)))
    dims = [] if is_whole else [from_the_end(arguments_of(node)["dim"], ndim)]
    return Locality(operands, dims, takes_any_rows=False)


def _indexed_dims(arguments: dict[str, Any]) -> list[int]:
    indices = {dim: index for dim, index in enumerate(arguments["indices"]) if index is not None}
    is_simple = [value_of(index).ndim for index in indices.values()] == [1]
    return list(indices) if is_simple else []


def _repeated_dims(arguments: dict[str, Any]) -> list[int]:
    repeats = arguments["repeats"]
    keeps_dims = len(repeats) == value_of(arguments["self"]).ndim
    return [dim for dim, times in enumerate(repeats) if keeps_dims and times != 1]


_DIVISIONS = (aten.div, aten.floor_divide, aten.remainder, aten.fmod)
_ALONG_DIM = (
    *(aten.mean.dim, aten.sum.dim_IntList, aten.prod.dim_int, aten.logsumexp.default),
    *(aten.var.correction, aten.var_mean.correction, aten.std.correction),
    *(aten.amax.default, aten.amin.default, aten.max.dim, aten.min.dim, aten.any.dim, aten.all.dim),
    *(aten.argmax.default, aten.argmin.default, aten.topk.default, aten.sort.default),
    *(aten.sort.stable, aten.linalg_vector_norm.default, aten.cumsum.default, aten.glu.default),
    *(aten._softmax.default, aten._safe_softmax.default, aten._log_softmax.default),
    *(aten.slice.Tensor, aten.select.int, *SPLITS, aten.unbind.int, aten.cat.default),
)
_UNTAGGED_POINTWISE = (aten._to_copy.default, aten.floor_divide.default, aten.hardswish.default)

RULES: dict[Any, Callable[[Node], Locality | None]] = {
    **dict.fromkeys(ops.DEFINITIONS, _as_defined),
    aten.native_layer_norm.default: _norm,
    aten._fused_rms_norm.default: _norm,
    aten.constant_pad_nd.default: _pad,
    aten.embedding.default: _embedding,
    aten.bmm.default: _batched_product,
    aten.mv.default: _batched_product,
    aten.flip.default: _rearranges(lambda arguments: arguments["dims"]),
    aten.roll.default: _rearranges(lambda arguments: arguments["dims"]),
    aten.index_select.default: _rearranges(lambda arguments: [arguments["dim"]]),
    aten.gather.default: _rearranges(lambda arguments: [arguments["dim"]], operands=2),
    aten.slice_scatter.default: _slice_scatter,
    aten.index.Tensor: _rearranges(_indexed_dims),
    aten.repeat.default: _rearranges(_repeated_dims),
    aten.copy.default: lambda node: Locality(tensors_among(node.args[1])),
    **dict.fromkeys(_ALONG_DIM, _along_dim),
    **dict.fromkeys(_UNTAGGED_POINTWISE, _pointwise),
}

MATMULS = [op for op, definition in ops.DEFINITIONS.items() if definition.weights]


def is_pointwise(node: Node) -> bool:
    tags = getattr(node.target, "tags", ())
    is_random = torch.Tag.nondeterministic_seeded in tags
    return torch.Tag.pointwise in tags and not is_random and not schema_of(node).is_mutable


def declare_by_rows(graph: Graph, counts: Mapping[str, int]) -> None:
    """For a host's ops, by name: so many arguments are rows, and every rank computes alike."""
    for node in graph.nodes:
        if schema_of(node) and name_of(node) in counts:
            node.meta[DECLARED] = counts[name_of(node)]


def locality_of(node: Node) -> Locality | None:
    if rule := RULES.get(node.target, _pointwise if is_pointwise(node) else None):
        return rule(node)
    if (count := node.meta.get(DECLARED)) is None:
        return None
    return Locality(tensors_among(node.args[:count]), [-1], tensors_among(node.args[count:]))


_RESHAPES = (
    *(aten.view.default, aten._unsafe_view.default, aten.reshape.default, aten.unsqueeze.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
    *(aten.alias.default, aten.detach.default),
)
_RESHAPES_IF_WHOLE = (aten.slice.Tensor, aten.select.int, aten.expand.default)


def is_reshape(node: Node) -> bool:
    """Whether the result is all of the first argument's elements, in their order."""
    if node.target not in _RESHAPES_IF_WHOLE:
        return node.target in _RESHAPES
    return same_size(*(math.prod(value.shape) for value in value_of((node, node.args[0]))))


def before_reshapes(node: Any) -> Node:
    while is_reshape(node):
        node = node.args[0]
    return cast(Node, node)


_ACROSS_TOKENS = (
    *(aten.mm, aten.bmm, aten.addmm, aten.convolution, aten.index, aten.index_select, aten.flip),
    *(aten.sum, aten.mean, aten.max, aten.min, aten.any, aten.all),
)


def works_across_tokens(node: Node) -> bool:
    """Whether an op usually needs all tokens. Where it has a locality, that is the last word."""
    keeps_state = node.target in ops.DEFINITIONS and mutates(node)
    return keeps_state or packet_of(node) in _ACROSS_TOKENS or "attention" in str(packet_of(node))


_UNIFORM = (
    *(aten.zeros, aten.zeros_like, aten.new_zeros, aten.ones, aten.ones_like, aten.new_ones),
    *(aten.full, aten.full_like, aten.new_full),
)


def is_uniform(node: Node) -> bool:
    """Whether all its elements are one constant. Of a tensor argument it reads only the shape."""
    return packet_of(node) in _UNIFORM
