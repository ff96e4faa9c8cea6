"""Routing and experts, on the vendor's kernels."""

from typing import Any

import torch
from torch import Tensor

from specfx.lowering.npu import vendor
from specfx.lowering.npu.dense import as_rows
from specfx.lowering.npu.tracing import when_run

_SOFTMAX, _SIGMOID = 0, 1
_BY_BEST_TWO = 1
_COUNTS = 1  # and not running totals


def moe_route(
    logits: Tensor,
    choice_bias: Tensor | None,
    scoring: str,
    top_k: int,
    groups: int,
    top_groups: int,
    norm_eps: float | None,
    scale: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The kernel always divides sigmoids by their sum. Other weights come from its scores."""
    rows, shape = as_rows(logits).float(), (*logits.shape[:-1], top_k)
    is_finished = scoring == "sigmoid" and norm_eps is not None
    grouping = {"k_group": top_groups, "group_count": groups, "group_select_mode": _BY_BEST_TWO}
    ending = (
        {"routed_scaling_factor": scale, "eps": norm_eps} if is_finished else {"out_flag": True}
    )
    results = vendor.moe_gating_top_k(
        rows,
        top_k,
        bias=choice_bias,
        norm_type=_SIGMOID if scoring == "sigmoid" else _SOFTMAX,
        **(grouping if top_groups < groups else {}),
        **ending,
    )
    ids = results[1].long()
    if is_finished:
        weights = results[0]
    else:
        is_late = scoring == "chosen_softmax"
        weights = rows.gather(1, ids).softmax(1) if is_late else results[2].gather(1, ids)
        if norm_eps is not None:
            weights = weights / (weights.sum(1, keepdim=True) + norm_eps)
        if scale != 1:
            weights = weights * scale
    return weights.to(dtype).view(shape), ids.view(shape)


def grouped_mlps(rows: Tensor, counts: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """`rows` are sorted by expert. Those past the `counts` are skipped, and come out undefined."""

    def project(x: Tensor, weights: Tensor) -> Tensor:
        product: Tensor = vendor.grouped_matmul(
            [x],
            [weights.transpose(1, 2)],
            group_list=counts,
            # It takes no list of one count, but that is its own running total.
            group_list_type=_COUNTS if down.shape[0] > 1 else 0,
            group_type=0,
            split_item=2,
        )[0]
        return product

    return project(vendor.swiglu(project(rows, gate_up), -1), down)


def zeroed_from(rows: Tensor, first: Tensor) -> Tensor:
    places = torch.arange(rows.shape[0], device=rows.device)
    return rows.masked_fill_((places >= first)[:, None], 0)


def moe_experts(
    x: Tensor, weights: Tensor, ids: Tensor, first: int | None, **stacked: Any
) -> Tensor:
    """`first` is None if every id is known to name one of these experts.

    Otherwise the others go to one more expert, whose rows come last and are never computed. The
    kernel could drop them itself, but its indices would then be ones that unpermute does not take.
    """
    gate_up, down = stacked["gate_up"], stacked["down"]
    held = total = down.shape[0]
    if first is not None:
        is_foreign, total = (ids < first) | (ids >= first + held), held + 1
        ids = (ids - first).masked_fill(is_foreign, held)
        weights = weights.masked_fill(is_foreign, 0)
    routed = vendor.moe_init_routing_v2(
        x.contiguous(),
        ids.int().contiguous(),
        expert_num=total,
        active_expert_range=[0, total],
        expert_tokens_num_type=_COUNTS,
        expert_tokens_num_flag=True,
    )
    counts = routed[2] if first is None else routed[2][:held]
    results = grouped_mlps(routed[0], counts, gate_up, down)
    if first is not None:
        results = when_run(zeroed_from, results, counts.sum())
    mixed: Tensor = vendor.moe_token_unpermute(results, routed[1], weights)
    return mixed
