"""The documented limits of the vendor's kernels, most of which its meta functions do not check.

None depends on the token count: the lowering arranges its operands so that any count fits.
"""

import operator
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from specfx.ir import ops
from specfx.ir.comm import collectives
from specfx.ir.comm.fused import matmuls_in
from specfx.ir.comm.groups import Group
from specfx.ir.graph import aten, is_plain_view, static_int, value_of
from specfx.lowering import operands
from specfx.lowering.npu.chips import Chip

HALVES = (torch.bfloat16, torch.float16)
_ON_EVERY_CHIP = (ops.linear, ops.rms_norm, ops.add_rms_norm)
_ANY = range(1, 2**63)


def outside(size: Any, allowed: Container[int], what: str) -> str | None:
    if (known := static_int(size)) is None:
        return f"the kernel needs a fixed number of {what}"
    if known in allowed:
        return None
    if not isinstance(allowed, range):
        return f"the kernel does not take {known} {what}"
    steps = f" in steps of {allowed.step}" * (allowed.step > 1)
    return f"the kernel takes {allowed[0]} to {allowed[-1]} {what}{steps}, not {known}"


def not_in_halves(x: Tensor) -> str | None:
    return None if x.dtype in HALVES else f"the kernel takes bfloat16 and float16, not {x.dtype}"


def _not_swiglu(activation: str) -> str | None:
    return None if activation == "silu" else f"the kernel gates by silu, not {activation}"


def _limit_norm(*arguments: Any) -> str | None:
    weight, _, offset, _ = arguments[-4:]
    if weight is not None and offset not in (0, 1):
        return f"the kernels add 0 or 1 to the weight, not {offset}"
    return None


def _limit_rope(x: Tensor, cos: Tensor, _: Tensor) -> str | None:
    rotated = outside(cos.shape[-1], range(2, 896, 2), "rotated features")
    return rotated or outside(x.shape[-1], _ANY, "features")


def _limit_attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> str | None:
    if static_int(key.shape[2]) != static_int(value.shape[2]):
        return "the kernel needs keys and values of one size"
    return (
        not_in_halves(query)
        or outside(query.shape[1], range(1, 257), "heads")
        or outside(query.shape[1] // key.shape[1], range(1, 65), "query heads for each key head")
        or outside(key.shape[2], range(16, 513, 16), "features in a head")
    )


def _limit_cached_attention(*arguments: Any) -> str | None:
    return "the kernel has no soft cap" if arguments[-1] else _limit_attention(*arguments)


def _limit_route(logits: Tensor, bias: Tensor | None, *settings: Any) -> str | None:
    scoring, top_k, groups, top_groups = settings[:4]
    groups, top_groups = (groups, top_groups) if top_groups < groups else (1, 1)
    if scoring == "chosen_softmax" and (bias is not None or groups > 1):
        return "the kernel chooses by scores, where this router's bias or groups go by logits"
    if reason := outside(logits.shape[-1], range(3, 2049), "experts"):
        return reason
    each = int(logits.shape[-1]) // groups
    return (
        outside(each, range(3, 2049), "experts in a group")
        or outside(
            -(-each // 32) * 32 * groups, range(1, 2049), "experts, with groups padded to 32"
        )
        or outside(top_k, range(1, each * top_groups + 1), "choices")
    )


def limit_experts(x: Tensor, _weights: Tensor, ids: Tensor, *rest: Any) -> str | None:
    _, down, activation = rest[:3]
    return (
        _not_swiglu(activation)
        or outside(down.shape[0], range(1, 1025), "experts on a rank")
        or outside(ids.shape[1], range(1, 513), "choices")
        or outside(x.shape[1], range(1, 65536), "features")
        or outside(2 * down.shape[2], range(1, 65536), "features in gate and up")
    )


def _limit_sampling(logits: Tensor, *_: Any) -> str | None:
    if logits.dtype == torch.float64:
        return "there is no kernel for torch.float64"
    return outside(logits.shape[1], _ANY, "tokens in the vocabulary")


LIMITS: dict[Any, Callable[..., str | None]] = {
    ops.linear: lambda *_: None,
    ops.gated_mlp: lambda *arguments: _not_swiglu(arguments[-1]),
    ops.rms_norm: _limit_norm,
    ops.add_rms_norm: _limit_norm,
    ops.rope: _limit_rope,
    ops.cached_attention: _limit_cached_attention,
    ops.block_attention: _limit_attention,
    ops.moe_route: _limit_route,
    ops.moe_experts: limit_experts,
    ops.filter_logits: _limit_sampling,
    ops.sample: _limit_sampling,
}


def _is_empty(argument: Any) -> bool:
    return isinstance(argument, Tensor) and 0 in map(static_int, argument.shape)


def refusal(op: Any, arguments: Sequence[Any], chip: Chip) -> str | None:
    """Why the kernel does not take these arguments, or None if it does."""
    if not chip.has_all_kernels:
        adds_one = op in (ops.rms_norm, ops.add_rms_norm) and arguments[-2]
        if op not in _ON_EVERY_CHIP or adds_one or arguments[0].dtype == torch.bfloat16:
            return f"a {chip.name} has no such kernel"
    if op in (ops.filter_logits, ops.sample):  # torch_npu makes float32 of the settings' float64
        arguments = [arguments[0], *map(_as_double, arguments[1:])]
    if op in (ops.cached_attention, ops.block_attention):  # whose places may lie on the host
        arguments = [*arguments[:5], *(_on(arguments[0].device, each) for each in arguments[5:])]
    if reason := operands.refusal(op, arguments, arguments[0].device.type):
        return reason
    return "an operand is empty" if any(map(_is_empty, arguments)) else LIMITS[op](*arguments)


def _on(device: torch.device, operand: Any) -> Any:
    return torch.empty_like(operand, device=device) if isinstance(operand, Tensor) else operand


def _as_double(setting: Any) -> Any:
    is_float = isinstance(setting, Tensor) and setting.dtype == torch.float32
    return torch.empty_like(setting, dtype=torch.float64) if is_float else setting


def fused_refusal(node: Node, group: Group, chip: Chip) -> str | None:
    """Why a matmul and its collective must be taken apart."""
    for op, arguments in matmuls_in(node):
        if reason := operands.refusal(op, arguments, arguments[0].device.type):
            return reason
        if any(map(_is_empty, arguments)):
            return "an operand is empty"
    if node.target is collectives.linear_reduce_scatter and node.args[2] is not None:
        return "the kernel takes no bias"
    x = value_of(node.args[0])
    return (
        not_in_halves(x)
        or outside(group.size, chip.fused_ranks, f"ranks of the {chip.name}")
        or outside(x.shape[-1], range(256, 65535), "input features")
    )


def fixed_top_k(node: Node) -> int | None:
    column: Any = node.args[2]
    return static_int(column.args[1]) if column.target is aten.full.default else None


def chosen_among(ids: Any) -> int | None:
    """If ids come from `moe_route`, its number of experts. A token's ids are then distinct."""
    while ids.target in (operator.getitem, collectives.gather_tokens) or is_plain_view(ids):
        ids = ids.args[0]
    return static_int(value_of(ids.args[0]).shape[-1]) if ids.target is ops.moe_route else None
