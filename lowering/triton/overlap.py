"""A matmul and its collective at once, by PyTorch's symmetric-memory kernels.

The choice rests on the token count and the group alone, so every rank makes the same.
"""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from specfx.ir.comm import collectives
from specfx.ir.comm.groups import Group
from specfx.ir.comm.transport import in_whole_shards, rows_per_rank
from specfx.lowering.triton import linear, symmetric_memory

# They read the weights once for each rank's rows, which only a matmul bound by arithmetic hides.
MIN_ROWS = 256


def _overlaps(rows: int, group: str, device: torch.device) -> bool:
    return rows >= MIN_ROWS and symmetric_memory.obstacle(Group(group), device) is None


def linear_reduce_scatter(x: Tensor, weight: Tensor, bias: Tensor | None, group: str) -> Tensor:
    count, ranks = math.prod(x.shape[:-1]), Group(group).size
    rows = rows_per_rank(count, ranks)
    if not _overlaps(rows, group, x.device):
        product = linear.linear(x, weight, bias)
        return cast(Tensor, collectives.reduce_scatter(product, x.ndim - 1, group))
    x = in_whole_shards(x.reshape(count, x.shape[-1]), ranks)
    shard: Tensor = torch.ops.symm_mem.fused_matmul_reduce_scatter(x, weight.T, "sum", 0, group)
    if bias is not None:  # each rank's bias is a term of the sum
        shard[: max(0, count - Group(group).rank * rows)] += collectives.all_reduce(bias, group)
    return shard


def gather_linear(
    shard: Tensor,
    tokens: Sequence[int],
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    group: str,
) -> list[Tensor]:
    if not _overlaps(len(shard), group, shard.device):
        return linear.linears(collectives.gather_tokens(shard, tokens, group), weights, biases)
    _, products = torch.ops.symm_mem.fused_all_gather_matmul(
        shard.contiguous(), [weight.T for weight in weights], 0, group
    )
    real = (product[: math.prod(tokens)].unflatten(0, tokens) for product in products)
    return [out if bias is None else out.add_(bias) for out, bias in zip(real, biases, strict=True)]


def gather_gated_mlp(shard: Tensor, tokens: Sequence[int], group: str, **mlp: Any) -> Tensor:
    if not _overlaps(len(shard), group, shard.device):
        return linear.gated_mlp(collectives.gather_tokens(shard, tokens, group), **mlp)
    weights, biases = (mlp["gate_weight"], mlp["up_weight"]), (mlp["gate_bias"], mlp["up_bias"])
    gate, up = gather_linear(shard, tokens, weights, biases, group)
    return linear.activate_in_place(gate, up, mlp["activation"])
