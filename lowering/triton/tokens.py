"""A rank's shard of the tokens, copied and padded in one pass."""

import math

import triton
import triton.language as tl
from torch import Tensor

from specfx.ir.comm.groups import Group
from specfx.ir.comm.transport import rows_per_rank
from specfx.lowering.triton.elements import Strided, at, begin
from specfx.lowering.triton.launching import blocks, launch, power_of_two

_TILE = 2048


@triton.jit(do_not_specialize=["first", "count", "shard_rows"])
def _split(
    x: Strided,
    out: Strided,
    first: tl.tensor,
    count: tl.tensor,
    shard_rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    begin(OVERLAPS)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (rows < shard_rows) & (columns < width)
    values = tl.load(at(x, (first + rows, columns)), mask & (first + rows < count), 0)
    tl.store(at(out, (rows, columns)), values, mask)


def shard_of(x: Tensor, token_dims: int, rank: int, size: int) -> Tensor:
    count, features = math.prod(x.shape[:token_dims]), x.shape[token_dims:]
    shard_rows, width = rows_per_rank(count, size), math.prod(features)
    out, columns = x.new_empty((shard_rows, *features)), min(_TILE, power_of_two(width))
    grid = blocks(shard_rows, _TILE // columns), blocks(width, columns)
    operands = x.reshape(count, width), out.view(shard_rows, width), rank * shard_rows, count
    launch(_split, grid, *operands, shard_rows, width, ROWS=_TILE // columns, COLUMNS=columns)
    return out


def split_tokens(x: Tensor, token_dims: int, group: str) -> Tensor:
    ranks = Group(group)
    return shard_of(x, token_dims, ranks.rank, ranks.size)
