"""A packed weight in a graph.

Each of these ops gives one as a plain matrix, so every op that takes a weight takes a packed one,
and no pass needs a rule for a format. A lowering that can read the format never makes that matrix.
"""

from typing import Any

import torch
from torch import Tensor

from specfx.ir.formats import FORMATS
from specfx.ir.ops.definition import DTYPES, OpDef, accumulation_dtype, define, misfit, misfit_if
from specfx.ir.packing import Packed, Rows


def _no_kernel_for(dtype: torch.dtype) -> str | None:
    return None if dtype in DTYPES else f"there is no kernel for {dtype}"


def _widen(packed: Tensor, format: str, features: int, dtype: torch.dtype) -> Tensor:
    """The weight of [..., features, depth] that `packed` holds in one of `FORMATS`."""
    return FORMATS[format].widen(packed)[..., :features, :].to(dtype).contiguous()


def _fake_widen(packed: Tensor, format: str, features: int, dtype: torch.dtype) -> Tensor:
    return packed.new_empty(Packed(packed, format, features, dtype).shape, dtype=dtype)


def _check_widen(packed: Tensor, format: str, features: int, dtype: torch.dtype) -> str | None:
    expected = FORMATS[format].shape_for(*Packed(packed, format, features, dtype).shape)
    return _no_kernel_for(dtype) or misfit_if(misfit(packed, *expected))


widen = define(OpDef(_widen, _fake_widen, _check_widen, {"packed": [torch.uint8]}))


def _widen_rows(codes: Tensor, scales: Tensor, zeros: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`(codes - zeros) * scales`, where each feature has a scale for every so many inputs.

    This is how torchao and Ascend's kernels hold a weight. Codes are int8, or else uint8 with two
    signed codes of four bits, the first of them low.
    """
    if codes.dtype == torch.uint8:
        pairs = codes.view(torch.int8)
        codes = torch.stack((pairs << 4 >> 4, pairs >> 4), -1).flatten(-2)
    groups: Tensor = codes.to(accumulation_dtype(dtype))
    groups = groups.unflatten(-1, (scales.shape[-1], -1))
    if zeros is not None:
        groups -= zeros[..., None]
    return groups.mul_(scales[..., None]).flatten(-2).to(dtype).contiguous()


def _fake_widen_rows(**operands: Any) -> Tensor:
    rows = Rows(**operands)
    return rows.codes.new_empty(rows.shape, dtype=rows.dtype)


def _check_widen_rows(codes: Tensor, scales: Tensor, zeros: Any, dtype: torch.dtype) -> str | None:
    faults = misfit(scales, *codes.shape[:-1], scales.shape[-1]), misfit(zeros, *scales.shape)
    return _no_kernel_for(dtype) or misfit_if(*faults)


_ROWS = {"codes": [torch.int8, torch.uint8], "scales": DTYPES, "zeros": [torch.int8]}
widen_rows = define(OpDef(_widen_rows, _fake_widen_rows, _check_widen_rows, _ROWS))


def _widen_int4pack(codes: Tensor, factors: Tensor, width: int) -> Tensor:
    """A weight as ATen packs it for `_weight_int4pack_mm_for_cpu`, `width` features at a time.

    For each input, the first half of those features have the low bits of a run of bytes. `factors`
    is [groups, features, 2], and a weight is `(code - 8) * factors[..., 0] + factors[..., 1]`.
    """
    pairs = codes.reshape(len(codes) // width, -1, width // 2)
    values = torch.cat((pairs & 15, pairs >> 4), -1).mT.reshape(len(codes), len(factors), -1)
    scales, middles = factors.permute(2, 1, 0)[..., None]
    weight = values.to(accumulation_dtype(factors.dtype)).sub_(8).mul_(scales).add_(middles)
    return weight.flatten(-2).to(factors.dtype).contiguous()


widen_int4pack = define(
    OpDef(
        _widen_int4pack,
        lambda codes, factors, **_: factors.new_empty((codes.shape[0], 2 * codes.shape[1])),
        lambda codes, factors, **_: misfit_if(misfit(factors, factors.shape[0], codes.shape[0], 2)),
        {"codes": [torch.uint8], "factors": DTYPES},
    )
)

WIDENINGS = (widen, widen_rows, widen_int4pack)
