"""Kernels that make each row of their result from one row: elementwise ops, and the embedding."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from specfx.lowering.triton.elements import Strided, activated, at, begin, read, rounded, write
from specfx.lowering.triton.formats import Weight, features_of
from specfx.lowering.triton.launching import as_rows, blocks, launch, power_of_two

_TILE = 1024


@triton.jit
def _tile(out_sizes: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    across = tl.cdiv(out_sizes[1], COLUMNS)
    rows = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = (tl.program_id(0) % across) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return rows, columns, (rows < out_sizes[0]) & (columns < out_sizes[1])


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """The closed form cancels near zero, so there it is the series."""
    square = x * x
    tail = 2 / 15 + square * (square * (62 / 2835) - 17 / 315)
    series = x * (1 + square * (square * tail - 1 / 3))
    return tl.where(square < 0.09, series, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit(do_not_specialize=["count"])
def _elementwise(
    out: Strided,
    count: tl.tensor,
    width: tl.tensor,
    x: Strided,
    constant: tl.tensor,
    KIND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    begin(OVERLAPS)
    rows, columns, mask = _tile((count, width), ROWS, COLUMNS)
    values = read(x, (rows, columns), mask)
    if KIND == "mul":
        values *= constant
    elif KIND == "div":
        values /= constant
    elif KIND == "soft_cap":
        values = rounded(_tanh(rounded(values / constant, out)), out) * constant
    else:
        values = activated(values, KIND)
    write(out, (rows, columns), values, mask)


@triton.jit(do_not_specialize=["count"])
def _look_up(
    out: Strided,
    count: tl.tensor,
    width: tl.tensor,
    table: Strided,
    ids: Strided,
    size: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    begin(OVERLAPS)
    rows, columns, mask = _tile((count, width), ROWS, COLUMNS)
    chosen = tl.load(at(ids, (rows,)), rows < count, 0)
    is_in_table = (chosen >= 0) & (chosen < size)
    values = read(table, (chosen, columns), mask & is_in_table)
    write(out, (rows, columns), tl.where(is_in_table, values, float("nan")), mask)


def _fill(out: Tensor, kernel: Any, *operands: Any) -> Tensor:
    count, width = as_rows(out).shape
    columns = min(_TILE, power_of_two(width))
    rows = _TILE // columns
    grid = (blocks(count, rows) * blocks(width, columns),)
    launch(kernel, grid, as_rows(out), count, width, *operands, ROWS=rows, COLUMNS=columns)
    return out


def _each(x: Tensor, kind: str, constant: float = 0.0) -> Tensor:
    return _fill(x.new_empty(x.shape), _elementwise, as_rows(x), constant, kind)


def activation(x: Tensor, function: str, is_spelled_out: bool) -> Tensor:
    return _each(x, function)


def scale(x: Tensor, factor: float, divides: bool) -> Tensor:
    return _each(x, "div" if divides else "mul", factor)


def soft_cap(x: Tensor, cap: float) -> Tensor:
    return _each(x, "soft_cap", cap)


def embedding(weight: Weight, ids: Tensor) -> Tensor:
    """An id outside the table gives a row of NaN, since to raise would wait for the device."""
    if not isinstance(weight, Tensor):
        return features_of(weight, ids.flatten()).view(*ids.shape, weight.shape[1])
    out = weight.new_empty((*ids.shape, weight.shape[1]))
    return _fill(out, _look_up, weight, ids.flatten(), len(weight))
