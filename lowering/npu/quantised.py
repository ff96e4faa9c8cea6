"""Products with a weight of int8 or int4, which the vendor's kernel widens as it reads."""

from typing import Any

import torch
from torch import Tensor

from specfx.ir import ops
from specfx.ir.packing import Rows
from specfx.lowering.npu import vendor
from specfx.lowering.npu.limits import MAX_QUANTISED_SIZE


def product(rows: Tensor, weight: Rows, bias: Tensor | None) -> Tensor:
    """A weight with more features than the kernel takes, as an output head has, goes in parts."""
    codes, scales, zeros, dtype = weight
    (features, width), groups = codes.shape, scales.shape[1]
    is_int4 = codes.dtype == torch.uint8
    group = (2 * width if is_int4 else width) // groups if groups > 1 else 0
    codes = codes.view(torch.int32) if is_int4 else codes
    factors = scales.to(dtype).contiguous(), None if zeros is None else -zeros.to(dtype)
    if bias is not None:
        bias = (bias.float() if dtype == torch.bfloat16 else bias).contiguous()
    parts, count = [], -(-features // MAX_QUANTISED_SIZE)
    for part in range(count):
        own = slice(features * part // count, features * (part + 1) // count)
        operands = [None if each is None else each[own].t() for each in (codes, *factors)]
        settings = {"bias": None if bias is None else bias[own], "antiquant_group_size": group}
        parts.append(vendor.weight_quant_batchmatmul(rows.contiguous(), *operands, **settings))
    return torch.cat(parts, 1) if parts[1:] else parts[0]


def linear(x: Tensor, weight: Rows, bias: Tensor | None) -> Tensor:
    result = product(x.reshape(-1, x.shape[-1]), weight, bias)
    return result.view((*x.shape[:-1], weight.codes.shape[0]))


def gated_mlp(
    x: Tensor, gate_weight: Rows, gate_bias: Any, up_weight: Rows, up_bias: Any, activation: str
) -> Tensor:
    both = torch.cat([linear(x, gate_weight, gate_bias), linear(x, up_weight, up_bias)], -1)
    hidden: Tensor = vendor.swiglu(both, -1)
    return hidden


def embedding(weight: Rows, ids: Tensor) -> Tensor:
    """Only the rows that are looked up are widened."""
    parts = (None if each is None else torch.embedding(each, ids) for each in weight[:3])
    rows: Tensor = ops.widen_rows(*parts, weight.dtype)
    return rows


READERS: dict[Any, Any] = {ops.linear: linear, ops.gated_mlp: gated_mlp, ops.embedding: embedding}
