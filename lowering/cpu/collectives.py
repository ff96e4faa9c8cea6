"""Collectives as kernel calls, for ranks that share memory.

Each runs the rounds of its op on the direct transport, with the same labels and the same order of
sums. So a compiled rank can meet an eager one, and both get the same bits.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from specfx.errors import ArgumentError
from specfx.ir import ops
from specfx.ir.comm import collectives
from specfx.ir.comm.expert_exchange import field_widths, fields_of, gather_together
from specfx.ir.comm.groups import Group
from specfx.ir.comm.transport import ONE_ROUND_BYTES, described, parts_of, rows_per_rank
from specfx.ir.ops.definition import twin_of
from specfx.lowering.cpu.abi import MAX_SCALARS, Call

Planned = tuple[Any, list[Call]]  # the result as meta tensors, and the calls that fill it


def copy_rows(out: Tensor, x: Tensor, mask: Tensor | None = None) -> Call:
    return Call("copy_rows", out, [x, mask], [x.itemsize])


def _rows(x: Tensor, token_dims: int) -> Planned:
    """Contiguous, with its tokens in one dimension."""
    dense = x if x.is_contiguous() else x.new_empty(x.shape)
    rows = dense.view(math.prod(x.shape[:token_dims]), *x.shape[token_dims:])
    return rows, [] if dense is x else [copy_rows(dense, x)]


def _sum(out: Tensor, terms: Tensor, each: int, label: str) -> Call:
    return Call("sum_ranks", out, [terms], [*[0] * (MAX_SCALARS - 1), each], label)


def _gather(whole: Tensor, shard: Tensor, shard_bytes: int, label: str) -> Call:
    return Call("gather_ranks", whole, [shard], [whole.itemsize, shard_bytes], label)


def _all_reduce(x: Tensor, group: str) -> Planned:
    terms, calls = _rows(x, max(x.ndim - 1, 0))
    total, label = x.new_empty(x.shape), described("an all-reduce", x.dtype, *terms.shape)
    if x.nbytes < ONE_ROUND_BYTES:
        return total, [*calls, _sum(total, terms, 0, label)]
    parts = parts_of(total.view(-1), (ranks := Group(group)).size)
    calls.append(_sum(parts[ranks.rank], terms, parts[0].numel(), label))
    calls.append(_gather(total, parts[ranks.rank], parts[0].nbytes, f"the sums of {label}"))
    return total, calls


def _reduce_scatter(x: Tensor, token_dims: int, group: str) -> Planned:
    terms, calls = _rows(x, token_dims)
    shard = x.new_empty((rows_per_rank(len(terms), Group(group).size), *terms.shape[1:]))
    label = described("a reduce-scatter", x.dtype, *terms.shape)
    return shard, [*calls, _sum(shard, terms, shard.numel(), label)]


def _split_tokens(x: Tensor, token_dims: int, group: str) -> Planned:
    whole, calls = _rows(x, token_dims)
    parts = parts_of(whole, (ranks := Group(group)).size)
    shard = x.new_empty(parts[0].shape)
    return shard, [*calls, copy_rows(shard, parts[ranks.rank])]


def _gather_tokens(shard: Tensor, tokens: Sequence[int], group: str) -> Planned:
    count = collectives.counted(shard, tokens, Group(group))
    own, calls = _rows(shard, 1)
    whole = shard.new_empty((count, *shard.shape[1:]))
    calls.append(
        _gather(whole, own, own.nbytes, described("an all-gather", own.dtype, *whole.shape))
    )
    return whole.view(*tokens, *shard.shape[1:]), calls


def _gather_features(x: Tensor, width: int, group: str) -> Planned:
    size = Group(group).size
    own = x.new_empty((*x.shape[:-1], each := rows_per_rank(width, size)))
    if x.shape[-1] > each:
        raise ArgumentError(f"a share of {width} features has up to {each}, not {x.shape[-1]}")
    parts, calls = _gather_tokens(own[None], [size], group)
    out = x.new_empty((*x.shape[:-1], width))
    pairs = zip(out.split(each, -1), parts, strict=False)
    joins = [copy_rows(place, part[..., : place.shape[-1]]) for place, part in pairs]
    return out, [copy_rows(own, x), *calls, *joins]


def _gather_together(shards: Sequence[Tensor], count: int, group: str) -> Planned:
    packed = shards[0].new_empty((len(shards[0]), sum(field_widths(shards))), dtype=torch.uint8)
    whole, calls = _gather_tokens(packed, [count], group)
    tables = [shard.new_empty((count, shard.shape[1])) for shard in shards]
    packing = map(copy_rows, fields_of(packed, shards), shards)
    return tables, [*packing, *calls, *map(copy_rows, tables, fields_of(whole, shards))]


PLANS: dict[Any, Callable[..., Planned]] = {
    collectives.all_reduce: _all_reduce,
    collectives.reduce_scatter: _reduce_scatter,
    collectives.split_tokens: _split_tokens,
    collectives.gather_tokens: _gather_tokens,
    collectives.gather_features: _gather_features,
    gather_together: _gather_together,
}


def _with_sum(norm: Any) -> Any:
    """An op like `norm`, whose `x` is still to be summed. With `token_dims` it is scattered too."""
    definition = ops.DEFINITIONS[norm]

    def reference(x: Tensor, residual: Tensor, token_dims: int, group: str, **rest: Any) -> Any:
        scatter, reduce = collectives.reduce_scatter, collectives.all_reduce
        sums = scatter(x, token_dims, group) if token_dims else reduce(x, group)
        return definition.reference(sums.view(residual.shape), residual, **rest)

    def plan(x: Tensor, residual: Tensor, *rest: Any) -> Planned:
        *rest_of_norm, token_dims, group = rest
        sums, calls = _reduce_scatter(x, token_dims, group) if token_dims else _all_reduce(x, group)
        out, total = definition.fake(residual)
        vectors = [each for each in rest_of_norm if isinstance(each, Tensor | None)]
        scalars = rest_of_norm[len(vectors) :]
        then = Call(
            definition.name, out, [total, sums.view(out.shape), residual, *vectors], scalars
        )
        if (last := calls[-1]).function != "sum_ranks":  # a long all-reduce ends with a gather
            return (out, total), [*calls, then]
        others = [*then.others, *[None] * (2 - len(vectors)), *last.others]
        fused = replace(then, function=f"sum_{definition.name}", others=others, label=last.label)
        fused = replace(fused, scalars=[*scalars, *last.scalars[len(scalars) :]])
        return (out, total), [*calls[:-1], fused]

    def fake(residual: Tensor, **_: Any) -> Any:
        return definition.fake(residual)

    further = "int token_dims", "str group"
    op = twin_of(norm, f"sum_{definition.name}", reference, *further, fake=fake)
    PLANS[op] = plan
    return op


WITH_SUM = {norm: _with_sum(norm) for norm in (ops.add_rms_norm, ops.add_layer_norm)}
