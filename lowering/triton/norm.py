"""RMSNorm and LayerNorm, alone or after a residual add. A row is read only once."""

import triton
import triton.language as tl
from torch import Tensor

from specfx.lowering.triton.elements import Strided, begin, read, rounded, write
from specfx.lowering.triton.launching import as_rows, blocks, launch, power_of_two

_LEAST_TILE = 512  # narrow rows, such as a head's, share a program


@triton.jit(do_not_specialize=["count"])
def _norm(
    x: Strided,
    residual: Strided,
    weight: Strided,
    bias: Strided,
    out: Strided,
    total: Strided,
    count: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    weight_offset: tl.tensor,
    ROUND_FIRST: tl.constexpr,
    CENTRES: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    begin(OVERLAPS)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    mask = (rows < count) & (columns < width)
    values = read(x, (rows, columns), mask)
    if weight is not None:
        scales = read(weight, (columns,), columns < width) + weight_offset
    if residual is not None:
        values = rounded(values + read(residual, (rows, columns), mask), out)
        write(total, (rows, columns), values, mask)
    if CENTRES:
        values = tl.where(mask, values - tl.sum(values, 1, keep_dims=True) / width, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / width + eps)
    if weight is not None:
        values = rounded(values, out) * rounded(scales, out) if ROUND_FIRST else values * scales
    if bias is not None:
        values += read(bias, (columns,), columns < width)
    write(out, (rows, columns), values, mask)


def _rows(x: Tensor | None) -> Tensor | None:
    return None if x is None else as_rows(x)


def normalise(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    residual: Tensor | None = None,
    bias: Tensor | None = None,
    weight_offset: float = 0.0,
    round_first: bool = False,
    centres: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Any of the four norms. A LayerNorm `centres`."""
    out, total = x.new_empty(x.shape), None if residual is None else x.new_empty(x.shape)
    count, width = as_rows(out).shape
    padded = power_of_two(width)
    rows = blocks(_LEAST_TILE, padded)
    tensors = _rows(x), _rows(residual), weight, bias, _rows(out), _rows(total)
    operands = *tensors, count, width, eps, weight_offset, round_first, centres
    warps = min(16, rows * padded // 512)
    launch(_norm, (blocks(count, rows),), *operands, ROWS=rows, WIDTH=padded, num_warps=warps)
    return out if total is None else (out, total)
