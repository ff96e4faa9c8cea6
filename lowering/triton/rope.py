"""RoPE, alone or together with the write to the cache."""

import triton
import triton.language as tl
from torch import Tensor

from specfx.lowering.triton.elements import Strided, at, begin, read, rounded, write
from specfx.lowering.triton.launching import blocks, launch, power_of_two

_TILE = 1024


@triton.jit
def _rotated(
    x: Strided,
    angles: tl.tuple,
    row: tl.tuple,
    columns: tl.tensor,
    mask: tl.tensor,
    TURNED: tl.constexpr,
) -> tl.tensor:
    """`x[*row, columns]`, with its first TURNED features rotated."""
    index = row + (columns,)
    values = read(x, index, mask)
    if TURNED:
        half: tl.constexpr = TURNED // 2
        is_turned, is_first = mask & (columns < TURNED), columns < half
        partners = read(x, row + ((columns + half) % TURNED,), is_turned)
        along = rounded(values * read(angles[0], index, is_turned), x)
        across = rounded(partners * read(angles[1], index, is_turned), x)
        values = tl.where(columns < TURNED, along + tl.where(is_first, -across, across), values)
    return values


@triton.jit
def _rotated_in_pairs(
    x: Strided,
    angles: tl.tuple,
    row: tl.tuple,
    columns: tl.tensor,
    mask: tl.tensor,
    TURNED: tl.constexpr,
    SPAN: tl.constexpr,
    WIDENS: tl.constexpr,
) -> tl.tensor:
    """As `_rotated`, but each even feature is paired with the next. SPAN of them share an angle."""
    values, is_turned = read(x, row + (columns,), mask), mask & (columns < TURNED)
    partners, angle = read(x, row + (columns ^ 1,), is_turned), row + (columns // SPAN,)
    along = values * read(angles[0], angle, is_turned)
    across = partners * read(angles[1], angle, is_turned)
    if not WIDENS:
        along, across = rounded(along, x), rounded(across, x)
    return tl.where(columns < TURNED, along + tl.where(columns % 2 == 0, -across, across), values)


@triton.jit(do_not_specialize=["count", "middle", "inner"])
def _rope(
    x: Strided,
    angles: tl.tuple,
    out: Strided,
    count: tl.tensor,
    middle: tl.tensor,
    inner: tl.tensor,
    width: tl.tensor,
    TURNED: tl.constexpr,
    SPAN: tl.constexpr,  # 0 pairs the halves
    WIDENS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    begin(OVERLAPS)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    mask = (rows < count) & (columns < width)
    row = (rows // inner // middle, rows // inner % middle, rows % inner)
    if SPAN:
        values = _rotated_in_pairs(x, angles, row, columns, mask, TURNED, SPAN, WIDENS)
    else:
        values = _rotated(x, angles, row, columns, mask, TURNED)
    write(out, (rows, columns), values, mask)


def rope(x: Tensor, cos: Tensor, sin: Tensor, width: int = 0, widens: bool = False) -> Tensor:
    """With a `width`, it is `interleaved_rope`."""
    out, angles = x.new_empty(x.shape), cos.shape[-1]
    if not out.numel():
        return out
    x, cos, sin = (_in_four_dims(t.expand(*x.shape[:-1], t.shape[-1])) for t in (x, cos, sin))
    count, padded = x.shape[:-1].numel(), power_of_two(x.shape[-1])
    rows = blocks(_TILE, padded)
    launch(
        _rope,
        (blocks(count, rows),),
        *(x, (cos, sin), out.view(count, -1), count, *x.shape[1:]),
        TURNED=width or angles,
        SPAN=width and width // angles,
        WIDENS=widens,
        ROWS=rows,
        WIDTH=padded,
        enable_fp_fusion=False,  # eager mode rounds both products
    )
    return out


def _in_four_dims(x: Tensor) -> Tensor:
    return x[None, None, None].flatten(0, -4)


@triton.jit
def is_in_cache(
    start: tl.tensor, position: tl.tensor, slots: tl.tensor, RING: tl.constexpr
) -> tl.tensor:
    farthest = tl.minimum(position, RING - 1) if RING else position
    return (start >= 0) & (position >= 0) & (farthest < slots - start)


@triton.jit
def slot_of(start: tl.tensor, position: tl.tensor, RING: tl.constexpr) -> tl.tensor:
    return start + (position % RING if RING else position)


@triton.jit
def _store_step(
    step: tl.tuple,
    angles: tl.tuple,
    rotated_query: Strided,
    caches: tl.tuple,
    places: tl.tuple,
    slots: tl.tensor,
    RING: tl.constexpr,
    SIZES: tl.constexpr,
    TURNED: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """`step` is query, key and value, and SIZES has the heads and the features of each."""
    begin(OVERLAPS)
    token, columns = tl.program_id(0), tl.arange(0, WIDTH)[None, :]
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    start, position = tl.load(at(places[0], (token,))), tl.load(at(places[1], (token,)))
    is_key = (heads < SIZES[1][0]) & (columns < SIZES[1][1])
    is_value = (heads < SIZES[2][0]) & (columns < SIZES[2][1])
    key = _rotated(step[1], angles, (token, heads), columns, is_key, TURNED)
    value = read(step[2], (token, heads, columns), is_value)
    if TURNED:
        is_query = (heads < SIZES[0][0]) & (columns < SIZES[0][1])
        query = _rotated(step[0], angles, (token, heads), columns, is_query, TURNED)
        write(rotated_query, (token, heads, columns), query, is_query)
    slot = (heads, slot_of(start, position, RING), columns)
    fits = is_in_cache(start, position, slots, RING)
    write(caches[0], slot, key, is_key & fits)
    write(caches[1], slot, value, is_value & fits)


def store_step(
    step: tuple[Tensor, Tensor, Tensor],
    angles: tuple[Tensor, ...],
    caches: tuple[Tensor, Tensor],
    places: tuple[Tensor, Tensor],
    ring: int,
) -> Tensor:
    """Write keys and values to their slots, and return the query.

    With `angles`, a cosine and a sine of [tokens, 1, features], query and key are rotated first.
    Without them the query only gives the grid, so the key stands in for it.
    """
    query, key, value = step
    rotated = query.new_empty(query.shape) if angles else query
    width = power_of_two(max(key.shape[2], value.shape[2]))
    heads, by_head = blocks(_TILE, width), [each.expand(*query.shape[:2], -1) for each in angles]
    launch(
        _store_step,
        (len(query), blocks(query.shape[1], heads)),
        *(step, by_head or None, rotated, caches, places, caches[0].shape[1]),
        RING=ring,
        SIZES=tuple(tuple(each.shape[1:]) for each in step),
        TURNED=angles[0].shape[-1] if angles else 0,
        HEADS=heads,
        WIDTH=width,
        enable_fp_fusion=False,
    )
    return rotated
