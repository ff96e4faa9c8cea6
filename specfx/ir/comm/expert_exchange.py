"""The ops that bring tokens to the ranks that hold their experts, and the results back.

A token travels once to a rank, with all its choices, however many of its experts are there. That
rank sums its own experts' terms, and the token's owner adds those sums in the order of the ranks.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from specfx.ir.comm.groups import Group
from specfx.ir.comm.transport import add_in_order, padded, rows_per_rank, transport_for
from specfx.ir.graph import arguments_of, static_int, value_of
from specfx.ir.ops import register

NO_EXPERT = -1
TABLES = ("x", "weights", "ids")  # the operands of `moe_experts` that travel with a token
_WORD = 8  # bytes; every dtype can start at a multiple


def experts_of(rank: int, size: int, num_experts: int) -> range:
    """The experts that a rank holds. They need not divide evenly, and there may be none."""
    return range(num_experts * rank // size, num_experts * (rank + 1) // size)


def most_choices(layers: Sequence[Node], group: Group) -> int:
    """The largest top-k of some `moe_experts`."""
    choices = (value_of(arguments_of(layer)["ids"]).shape[1] for layer in layers)
    return max(static_int(count) or group.size for count in choices)


def _holder_of(ids: Tensor, size: int, num_experts: int) -> Tensor:
    """The inverse of `experts_of`. An id that names no expert gives no rank."""
    return ((ids + 1) * size - 1) // num_experts


def field_widths(tables: Sequence[Tensor]) -> list[int]:
    return [math.ceil(table.shape[1] * table.element_size() / _WORD) * _WORD for table in tables]


def fields_of(packed: Tensor, tables: Sequence[Tensor]) -> list[Tensor]:
    """Views of packed rows, with the dtypes and widths of `tables`."""
    widths = field_widths(tables)
    return [
        packed[:, end - width : end].view(table.dtype)[:, : table.shape[1]]
        for table, width, end in zip(tables, widths, accumulate(widths), strict=True)
    ]


def _pack(tables: Sequence[Tensor]) -> Tensor:
    """Several tables side by side as bytes, so that they travel in one message."""
    packed = tables[0].new_zeros((len(tables[0]), sum(field_widths(tables))), dtype=torch.uint8)
    for field, table in zip(fields_of(packed, tables), tables, strict=True):
        field.copy_(table)
    return packed


def _gather_together(shards: Sequence[Tensor], count: int, group: str) -> list[Tensor]:
    ranks, packed = Group(group), _pack(shards)
    whole = transport_for(packed, ranks).all_gather(packed, count, ranks)
    return [padded(field, count) for field in fields_of(whole, shards)]


def _dispatch_tokens(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    count: int,
    num_experts: int,
    fixed_up_to: int,
    group: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """From shards of `count` tokens: the three tables of those that came, and their way back.

    The tables have room for every rank's shard, so no token is ever dropped, and rows that hold
    none name no expert. Up to `fixed_up_to` tokens, all that room is sent, and no size depends on
    data. Above it, the host waits for the counts and sends only what is needed.
    """
    ranks, tables, rows = Group(group), (x, weights, ids), len(x)
    packed, room = _pack(tables), ranks.size * rows
    own_ids = fields_of(packed, tables)[-1]
    own_ids[max(0, count - ranks.rank * rows) :] = NO_EXPERT
    all_to_all = transport_for(packed, ranks).all_to_all

    if count <= fixed_up_to:
        places = torch.arange(room, device=x.device)
        sent = received = [rows] * ranks.size
    else:
        holders = _holder_of(own_ids, ranks.size, num_experts)
        is_wanted = (holders == torch.arange(ranks.size, device=x.device)[:, None, None]).any(-1)
        places = is_wanted.flatten().nonzero()[:, 0]
        sizes, ones = is_wanted.sum(1), [1] * ranks.size
        sent, received = torch.stack([sizes, all_to_all(sizes, ones, ones, ranks)]).tolist()

    arrived = all_to_all(packed[places % max(rows, 1)], sent, received, ranks)
    x, weights, ids = (padded(field, room) for field in fields_of(arrived, tables))
    ids[len(arrived) :] = NO_EXPERT
    return x, weights, ids, padded(places, room), torch.tensor([sent, received], device="cpu")


def _combine_tokens(
    results: Tensor, places: Tensor, sizes: Tensor, count: int, fixed_up_to: int, group: str
) -> Tensor:
    """Each token's sum over the ranks that it was dispatched to, as a shard."""
    ranks, results = Group(group), results.contiguous()
    rows, all_to_all = rows_per_rank(count, ranks.size), transport_for(results, ranks).all_to_all
    if count <= fixed_up_to:
        terms = all_to_all(results, [rows] * ranks.size, [rows] * ranks.size, ranks)
    else:
        sent, received = sizes.tolist()
        returned = all_to_all(results[: sum(received)], received, sent, ranks)
        terms = torch.zeros_like(results).index_copy_(0, places[: sum(sent)], returned)
    shard = results.new_empty((rows, results.shape[1]))
    add_in_order(terms.view(ranks.size, *shard.shape).unbind(), shard)
    return shard


def _fake_together(shards: Sequence[Tensor], count: int, _: str) -> list[Tensor]:
    return [shard.new_empty((count, shard.shape[1])) for shard in shards]


def _fake_dispatched(x: Tensor, weights: Tensor, ids: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    size = Group(rest[-1]).size
    room = size * x.shape[0]
    tables = (table.new_empty((room, table.shape[1])) for table in (x, weights, ids))
    return *tables, ids.new_empty((room,)), ids.new_empty((2, size), device="cpu")


def _fake_combined(results: Tensor, _places: Any, _sizes: Any, count: int, *rest: Any) -> Tensor:
    return results.new_empty((rows_per_rank(count, Group(rest[-1]).size), results.shape[1]))


gather_together = register(_gather_together, _fake_together)
dispatch_tokens = register(_dispatch_tokens, _fake_dispatched)
combine_tokens = register(_combine_tokens, _fake_combined)
