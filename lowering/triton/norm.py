"""RMSNorm and LayerNorm, alone or after a residual add. A row is read only once."""

import triton
import triton.language as tl
from torch import Tensor

from specfx.lowering.triton.elements import Strided, begin, read, rounded, write
from specfx.lowering.triton.launching import as_rows, blocks, launch, power_of_two, strided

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


def _run(
    x: Tensor,
    residual: Tensor | None,
    total: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    *settings: float,
) -> Tensor:
    out = x.new_empty(x.shape)
    count, width = as_rows(out).shape
    padded = power_of_two(width)
    rows = blocks(_LEAST_TILE, padded)
    x, residual, result, total = (  # type: ignore[assignment]
        None if each is None else as_rows(each) for each in (x, residual, out, total)
    )
    launch(
        _norm,
        out.device,
        (blocks(count, rows),),
        *map(strided, (x, residual, weight, bias, result, total)),
        count,
        width,
        *settings,
        ROWS=rows,
        WIDTH=padded,
        num_warps=min(16, rows * padded // 512),
    )
    return out


def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, weight_offset: float, round_first: bool
) -> Tensor:
    return _run(x, None, None, weight, None, eps, weight_offset, round_first, False)


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    weight_offset: float,
    round_first: bool,
) -> tuple[Tensor, Tensor]:
    total = x.new_empty(x.shape)
    return _run(x, residual, total, weight, None, eps, weight_offset, round_first, False), total


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return _run(x, None, None, weight, bias, eps, 0.0, False, True)


def add_layer_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    total = x.new_empty(x.shape)
    return _run(x, residual, total, weight, bias, eps, 0.0, False, True), total
