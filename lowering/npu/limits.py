"""The documented limits of the vendor's kernels, most of which its meta functions do not check.

None depends on the token count: the lowering arranges its operands so that any count fits.
"""

import operator
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from specfx.ir import ops
from specfx.ir.comm import collectives
from specfx.ir.comm.fused import matmuls_in
from specfx.ir.comm.groups import Group
from specfx.ir.graph import (
    arguments_of,
    aten,
    is_plain_view,
    is_row_major,
    static_int,
    tensors_among,
    value_of,
)
from specfx.ir.ops.attention import PLACES
from specfx.ir.shapes import width_of
from specfx.lowering.npu import vendor
from specfx.lowering.npu.chips import Chip

HALVES = (torch.bfloat16, torch.float16)
_ON_EVERY_CHIP = (
    *(ops.linear, ops.rms_norm, ops.add_rms_norm, ops.layer_norm, ops.embedding),
    *(ops.activation, ops.scale, ops.soft_cap),
)
_FUSED_BUFFER_MEGABYTES = 200
_ANY = range(1, 2**63)
MAX_QUANTISED_SIZE = 65535  # of a weight, along either dimension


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


def quantised(codes: Tensor, scales: Tensor, dtype: torch.dtype, **_: Any) -> str | None:
    depth = codes.shape[-1] * (2 if codes.dtype == torch.uint8 else 1)
    if dtype not in HALVES:
        return f"the kernel takes bfloat16 and float16, not {dtype}"
    if not codes.is_contiguous():
        return "the codes must be contiguous"
    in_a_group = range(32, MAX_QUANTISED_SIZE, 32) if static_int(scales.shape[-1]) != 1 else _ANY
    return (
        outside(codes.shape[0], _ANY[1:], "features")
        or outside(depth, range(16, MAX_QUANTISED_SIZE + 1, 8), "inputs")
        or outside(depth // scales.shape[-1], in_a_group, "inputs for each scale")
    )


def swiglu(activation: str, **_: Any) -> str | None:
    return None if activation == "silu" else f"the kernel gates by silu, not {activation}"


def rms_norm(weight: Tensor | None, weight_offset: float, **_: Any) -> str | None:
    if weight is not None and weight_offset not in (0, 1):
        return f"the kernels add 0 or 1 to the weight, not {weight_offset}"
    return None


def rope(x: Tensor, cos: Tensor, **rest: Any) -> str | None:
    rotated = outside(rest.get("width", cos.shape[-1]), range(2, 896, 2), "rotated features")
    return rotated or outside(x.shape[-1], _ANY, "features")


def attention(
    query: Tensor, key: Tensor, value: Tensor, softcap: float = 0.0, **rest: Any
) -> str | None:
    if rest.get("sinks") is not None or rest.get("is_chunked") or rest.get("ring"):
        return "specfx does not give the vendor's kernel sinks, chunks or rings"
    if rest.get("slopes") is not None or rest.get("chosen") is not None:
        return "specfx does not give the vendor's kernel slopes or chosen keys"
    if softcap:
        return "the kernel has no soft cap"
    if static_int(key.shape[2]) != static_int(value.shape[2]):
        return "the kernel needs keys and values of one size"
    return (
        not_in_halves(query)
        or outside(query.shape[1], range(1, 257), "heads")
        or outside(query.shape[1] // key.shape[1], range(1, 65), "query heads for each key head")
        or outside(key.shape[2], range(16, 513, 16), "features in a head")
    )


def route(logits: Tensor, top_k: int, groups: int, top_groups: int, **rest: Any) -> str | None:
    groups, top_groups = (groups, top_groups) if top_groups < groups else (1, 1)
    if rest["scoring"] == "chosen_softmax" and (rest["choice_bias"] is not None or groups > 1):
        return "the kernel chooses by scores, where this router's bias or groups go by logits"
    if reason := outside(logits.shape[-1], range(3, 2049), "experts"):
        return reason
    each = int(logits.shape[-1]) // groups
    padded = -(-each // 32) * 32 * groups
    return (
        outside(each, range(3, 2049), "experts in a group")
        or outside(padded, range(1, 2049), "experts, with groups padded to 32")
        or outside(top_k, range(1, each * top_groups + 1), "choices")
    )


def experts(x: Tensor, ids: Tensor, down: Tensor, activation: str, **rest: Any) -> str | None:
    if rest["gating"] != "halves" or any(
        rest[f"{n}_bias"] is not None for n in ("gate_up", "down")
    ):
        return "the kernels take gated experts without biases or clamps"
    return (
        swiglu(activation)
        or outside(down.shape[0], range(1, 1025), "experts on a rank")
        or outside(ids.shape[1], range(1, 513), "choices")
        or outside(x.shape[1], range(1, 65536), "features")
        or outside(2 * down.shape[2], range(1, 65536), "features in gate and up")
    )


def sampler(logits: Tensor, **_: Any) -> str | None:
    if logits.dtype == torch.float64:
        return "there is no kernel for torch.float64"
    return outside(logits.shape[1], _ANY, "tokens in the vocabulary")


def any_empty(arguments: Sequence[Any]) -> str | None:
    shapes = (each.shape for each in arguments if isinstance(each, Tensor))
    return "an operand is empty" if any(0 in map(static_int, shape) for shape in shapes) else None


def missing_on(chip: Chip, op: Any, operands: Mapping[str, Any]) -> str | None:
    dtype = next(iter(operands.values())).dtype
    is_common = op in _ON_EVERY_CHIP and dtype != torch.bfloat16
    if chip.has_all_kernels or (is_common and not operands.get("weight_offset")):
        return None
    return f"a {chip.name} has no such kernel"


def as_the_kernel_reads(operands: Mapping[str, Any]) -> dict[str, Any]:
    """Attention's places may lie on the host, and torch_npu makes float32 of a float64 setting."""
    device = next(iter(operands.values())).device

    def read(name: str, operand: Any) -> Any:
        if name in PLACES:
            return torch.empty_like(operand, device=device)
        is_narrowed = name in ("temperature", "top_p", "min_p") and operand.dtype == torch.float32
        return torch.empty_like(operand, dtype=torch.float64) if is_narrowed else operand

    return {name: read(name, operand) for name, operand in operands.items()}


def fused_refusal(node: Node, device: torch.device, chip: Chip) -> str | None:
    """Why a matmul and its collective must be taken apart."""
    for op, arguments in matmuls_in(node):
        definition = ops.DEFINITIONS[op]
        operands = definition.named(arguments)
        if reason := definition.refusal(operands, device.type) or any_empty(arguments):
            return reason
    if arguments_of(node).get("bias") is not None:
        return "the kernel takes no bias"
    if not all(map(is_row_major, value_of(tensors_among(node.args[1:])))):
        return "its weights must be contiguous"
    if chip.fused_mode == "aiv" and vendor.buffer_bytes() < _FUSED_BUFFER_MEGABYTES << 20:
        return f"the kernel needs an HCCL_BUFFSIZE of at least {_FUSED_BUFFER_MEGABYTES}"
    x, group = value_of(node.args[0]), Group(arguments_of(node)["group"])
    return (
        not_in_halves(x)
        or outside(group.size, chip.fused_ranks, f"ranks of the {chip.name}")
        or outside(x.shape[-1], range(256, 65535), "input features")
    )


def fixed_top_k(node: Node) -> int | None:
    column = arguments_of(node)["top_k"]
    return static_int(column.args[1]) if column.target is aten.full.default else None


def chosen_among(ids: Any) -> int | None:
    """If ids come from `moe_route`, its number of experts. A token's ids are then distinct."""
    while ids.target in (operator.getitem, collectives.gather_tokens) or is_plain_view(ids):
        ids = ids.args[0]
    return width_of(arguments_of(ids)["logits"]) if ids.target is ops.moe_route else None
