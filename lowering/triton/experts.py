"""A mixture's experts: sort the choices into tiles of one expert, multiply twice, and mix.

A choice is a token's row times top-k, plus its place. Rows are read from where they lie.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from specfx.ir.formats import PANEL
from specfx.lowering.triton.elements import (
    Strided,
    activated,
    at,
    begin,
    gated,
    read,
    rounded,
    write,
)
from specfx.lowering.triton.formats import Format, Loading, Weight, bytes_of, format_of, loading_of
from specfx.lowering.triton.launching import blocks, chip_of, constants, launch, power_of_two
from specfx.lowering.triton.matmul import Tiling, products, tiling_of_codes

_MIX_TILE = 512
_PANEL = tl.constexpr(PANEL)


def tiling_for(choices: int, num_experts: int, weights: int, loading: Loading) -> Tiling:
    if choices <= 8 * num_experts:
        return Tiling(16, 32, 256, 4, 3) if loading == "plain" else tiling_of_codes(16, loading)
    return Tiling(64 if choices <= 64 * num_experts else 128, 128 // weights, 64, 8, 3)


@triton.jit
def _held_experts(
    ids: Strided,
    choices: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    held: tl.tensor,
    TOP_K: tl.constexpr,
) -> tl.tensor:
    """Each choice's place among this rank's experts, or -1."""
    places = tl.load(at(ids, (choices // TOP_K, choices % TOP_K)), choices < count) - first
    return tl.where((choices < count) & (places >= 0) & (places < held), places, -1).to(tl.int32)


@triton.jit(do_not_specialize=["count", "first", "held", "room"])
def _permute(
    ids: Strided,
    order: Strided,
    owners: Strided,
    count: tl.tensor,
    first: tl.tensor,
    held: tl.tensor,
    room: tl.tensor,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    SCAN: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """One program for each expert lists its choices in `order`, and its tiles in `owners`.

    `owners` has `room` tiles. Unused ones, and the rest of an expert's last tile, hold -1.
    """
    begin(OVERLAPS)
    own, lanes, experts = tl.program_id(0), tl.arange(0, SCAN), tl.arange(0, EXPERTS)
    sizes = tl.zeros([EXPERTS], tl.int32)
    for offset in range(0, count, SCAN):
        chosen = _held_experts(ids, offset + lanes, count, first, held, TOP_K)
        sizes += tl.histogram(chosen, EXPERTS, chosen >= 0)
    tiles = (sizes + ROWS - 1) // ROWS
    start = tl.sum(tl.where(experts < own, tiles, 0))
    end = tl.sum(tl.where(experts <= own, tiles, 0))
    for offset in range(start, tl.where(own == held - 1, room, end), SCAN):
        tile = offset + lanes
        is_own = tile < end
        is_written = is_own | (own == held - 1) & (tile < room)
        tl.store(owners[0] + tile, tl.where(is_own, own, -1), is_written)
    if start == end:
        return
    filled = start * ROWS
    for offset in range(0, count, SCAN):
        is_own = _held_experts(ids, offset + lanes, count, first, held, TOP_K) == own
        tl.store(order[0] + filled + tl.cumsum(is_own.to(tl.int32)) - 1, offset + lanes, is_own)
        filled += tl.sum(is_own.to(tl.int32))
    rest = filled + tl.arange(0, ROWS)
    tl.store(order[0] + rest, -1, rest < end * ROWS)


@triton.jit
def _clamped(
    pairs: tl.tensor, like: Strided, LIMIT: tl.constexpr, SHARPNESS: tl.constexpr
) -> tl.tensor:
    gate, up = tl.split(tl.reshape(rounded(pairs, like), [pairs.shape[0], pairs.shape[1] // 2, 2]))
    gate = rounded(tl.minimum(gate, LIMIT, tl.PropagateNan.ALL), like)
    up = rounded(tl.clamp(up, -LIMIT, LIMIT, tl.PropagateNan.ALL), like)
    opening = rounded(tl.sigmoid(rounded(gate * SHARPNESS, like)), like)
    return rounded(up + 1, like) * rounded(gate * opening, like)


@triton.jit
def _multiply(
    x: Strided,
    weights: Strided,
    FORMAT: Format,
    bias: Strided,
    order: Strided,
    owners: Strided,
    out: Strided,
    width: tl.tensor,
    depth: tl.tensor,
    CHOICES_PER_ROW: tl.constexpr,
    GATING: tl.constexpr,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """A row of `out` for each choice. GATING is a gating, an activation, a limit, a sharpness.

    `width` counts the features of one product, of which "halves" takes two.
    """
    begin(OVERLAPS)
    strips = (width + FEATURES - 1) // FEATURES
    tile, strip = tl.program_id(0) // strips, tl.program_id(0) % strips
    expert = tl.load(owners[0] + tile)
    choices = tl.load(order[0] + tile * ROWS + tl.arange(0, ROWS)[:, None])
    if expert < 0:
        return
    features = strip * FEATURES + tl.arange(0, FEATURES)[None, :]
    rows, is_row, is_feature = choices // CHOICES_PER_ROW, choices >= 0, features < width
    own = (at(weights, (expert,)), weights[2], weights[3])
    if GATING[0] == "halves":
        half = width if FORMAT[1] == "plain" else width // _PANEL
        second = (at(weights, (expert, half)), weights[2], weights[3])
        total, up = products(
            x, rows, is_row, own, second, FORMAT, features, is_feature, 0, depth, DEPTH
        )
        if bias is not None:
            up += read(bias, (expert, width + features), is_feature)
    else:
        total, _ = products(
            x, rows, is_row, own, None, FORMAT, features, is_feature, 0, depth, DEPTH
        )
    if bias is not None:
        total += read(bias, (expert, features), is_feature)
    if GATING[0] == "clamped":
        pairs = strip * (FEATURES // 2) + tl.arange(0, FEATURES // 2)[None, :]
        hidden = _clamped(total, out, GATING[2], GATING[3])
        write(out, (choices, pairs), hidden, is_row & (2 * pairs < width))
    else:
        if GATING[0] == "halves":
            total = gated(total, up, out, GATING[1])
        elif GATING[0] == "none":
            total = activated(rounded(total, out), GATING[1])
        write(out, (choices, features), total, is_row & is_feature)


@triton.jit(do_not_specialize=["first", "held"])
def _mix(
    results: Strided,
    weights: Strided,
    ids: Strided,
    out: Strided,
    width: tl.tensor,
    first: tl.tensor,
    held: tl.tensor,
    TOP_K: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    begin(OVERLAPS)
    token, places = tl.program_id(0), tl.arange(0, PADDED)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    choices, is_place = token * TOP_K + places, places < TOP_K
    terms = read(results, (choices, columns), is_place & (columns < width))
    terms *= read(weights, (token, places), is_place)
    if weights[0].dtype == out[0].dtype:
        terms = rounded(terms, out)
    is_held = _held_experts(ids, choices, (token + 1) * TOP_K, first, held, TOP_K) >= 0
    total = tl.sum(tl.where(is_held, terms, 0.0), 0, keep_dims=True)
    write(out, (token, columns), total, columns < width)


def moe_experts(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    gate_up: Weight,
    down: Weight,
    activation: str,
    first_expert: int,
    num_experts: int,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gating: str = "halves",
    limit: float = 0.0,
    sharpness: float = 1.0,
) -> Tensor:
    (tokens, top_k), (held, features, hidden), count = ids.shape, down.shape, ids.numel()
    if not (count and held):
        return x.new_zeros((tokens, features))
    rows = tiling_for(count, num_experts, 1, "plain").rows
    room = min(count, count // rows + held)
    order, owners = (ids.new_empty(size, dtype=torch.int32) for size in (room * rows, room))
    sizes = {"EXPERTS": power_of_two(held, 64), "ROWS": rows, "SCAN": 128 if count <= 256 else 1024}
    launch(_permute, (held,), ids, order, owners, count, first_expert, held, room, top_k, **sizes)

    def multiply(x: Tensor, stacked: Weight, bias: Any, per_row: int, kind: str) -> Tensor:
        out, depth = x.new_empty((count, hidden if kind else features)), x.shape[1]
        halves = 2 if kind == "halves" else 1
        width, how = stacked.shape[1] // halves, constants(kind, activation, limit, sharpness)
        kinds = halves, loading_of(stacked)
        tiling = tiling_for(count, num_experts, *kinds).fitted(chip_of(x.device), x, *kinds)
        weight = bytes_of(stacked), format_of(stacked), bias
        operands = x, *weight, order, owners, out, width, depth, per_row, how
        launch(_multiply, (room * blocks(width, tiling.features),), *operands, **tiling.settings())
        return out

    results = multiply(multiply(x, gate_up, gate_up_bias, top_k, gating), down, down_bias, 1, "")
    out = x.new_empty((tokens, features))
    grid = tokens, blocks(features, _MIX_TILE)
    operands = results, weights, ids, out, features, first_expert, held, top_k
    launch(_mix, grid, *operands, PADDED=power_of_two(top_k), TILE=_MIX_TILE, num_warps=2)
    return out
