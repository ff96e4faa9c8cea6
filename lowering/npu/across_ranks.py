"""The vendor's kernels that compute and communicate at once.

`communicator` is HCCL's name for the group.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from specfx.ir.comm.transport import in_whole_shards
from specfx.ir.ops import ACTIVATIONS
from specfx.lowering.npu import dense, vendor
from specfx.lowering.npu.chips import Chip
from specfx.lowering.npu.experts import grouped_mlps
from specfx.lowering.npu.tracing import when_run


@dataclass(frozen=True)
class Ranks:
    communicator: str
    size: int
    rank: int
    chip: Chip


def linear_reduce_scatter(x: Tensor, weight: Tensor, bias: None, ranks: Ranks) -> Tensor:
    rows = when_run(in_whole_shards, dense.as_rows(x), ranks.size)
    shard: Tensor = vendor.mm_reduce_scatter_base(
        rows, weight.t(), ranks.communicator, ranks.size, comm_mode=ranks.chip.fused_mode
    )
    return shard


def gather_linear(
    shard: Tensor,
    tokens: Sequence[int],
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    ranks: Ranks,
) -> list[Tensor]:
    """The kernel takes one layer and no bias. Further layers read the rows that it gathered."""
    results = vendor.all_gather_base_mm(
        shard.contiguous(),
        weights[0].t(),
        ranks.communicator,
        ranks.size,
        gather_output=len(weights) > 1 or ranks.chip.fused_mode == "aiv",  # which allows no other
        comm_mode=ranks.chip.fused_mode,
    )
    count = math.prod(tokens[1:], start=tokens[0])
    first = results[0].narrow(0, 0, count)
    products = [first if biases[0] is None else first + biases[0]]
    for weight, bias in zip(weights[1:], biases[1:], strict=True):
        products.append(F.linear(results[1].narrow(0, 0, count), weight, bias))
    return [
        out.view(*tokens, weight.shape[0]) for out, weight in zip(products, weights, strict=True)
    ]


def gather_gated_mlp(shard: Tensor, tokens: Sequence[int], ranks: Ranks, **mlp: Any) -> Tensor:
    weights, biases = (mlp["gate_weight"], mlp["up_weight"]), (mlp["gate_bias"], mlp["up_bias"])
    gate, up = gather_linear(shard, tokens, weights, biases, ranks)
    return ACTIVATIONS[mlp["activation"]](gate) * up


def real_rows(shard: Tensor, count: int, rank: int) -> Tensor:
    """Which rows of a shard are tokens, and not padding."""
    return torch.arange(shard.shape[0], device=shard.device) < count - rank * shard.shape[0]


def experts_by_mc2(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    gate_up: Tensor,
    down: Tensor,
    count: int,
    ranks: Ranks,
) -> Tensor:
    """From shards of `count` tokens to a shard of their results."""
    mc2 = ranks.chip.mc2
    assert mc2 is not None
    is_real, ids, weights = when_run(real_rows, x, count, ranks.rank), ids.int(), weights.float()
    group = ranks.communicator, ranks.size, ranks.rank, down.shape[0] * ranks.size
    shared = {"x_active_mask": is_real, "comm_alg": mc2.algorithm}
    sent = vendor.moe_distribute_dispatch_v2(
        x, ids, *group, expert_scales=weights if mc2.sends_weights else None, **shared
    )
    results = grouped_mlps(sent[0], sent[3], gate_up, down)
    mixed: Tensor = vendor.moe_distribute_combine_v2(
        results,
        ids,
        sent[2],
        sent[4],
        weights,
        *group,
        expand_scales=sent[6],
        **shared,
    )
    return mixed.masked_fill_(~is_real[:, None], 0)
