"""Linear layers and gated MLPs. Few rows stream the weights once; many go to the vendor's BLAS."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from specfx.errors import ArgumentError
from specfx.lowering.triton.elements import Strided, at, begin, gated, read, write
from specfx.lowering.triton.formats import Loading, Weight, bytes_of, format_of, loading_of, plain
from specfx.lowering.triton.launching import Chip, as_rows, blocks, chip_of, launch, power_of_two
from specfx.lowering.triton.matmul import Tiling, prefetch, products, tiling_of_codes

FEW_ROWS = 32
_TILE = 1024
_REGISTERS = 168  # of a thread, so that three programs of four warps fit on a processor
_LEAST_SPLIT_DEPTH = 512
# The programs that share a processor, so that one widens while another waits, and the most splits.
_SPLITTING = {"plain": (1, 4), "words": (2, 4), "bytes": (4, 8)}


def tiling_for(chip: Chip, x: Tensor, features: int, weights: int, loading: Loading) -> Tiling:
    """The fastest of a sweep on an H100, within whole layers of models of 0.6B to 8B parameters.

    `features` are those of all layers in the launch, and a program reads so many `weights`.
    """
    rows = power_of_two(len(x), 16)
    if loading != "plain":
        tiling = tiling_of_codes(rows, loading)
    elif features <= 32 * chip.processors:
        # So deep that no two programs fit on a processor. They start as soon as the last kernel
        # makes room, and would crowd on the first processors to do so.
        tiling = Tiling(rows, 32, 256, 4, 6, ahead=8)
    elif weights == 1 and features >= 128 * chip.processors:
        tiling = Tiling(rows, 64, 128, 4, 4)
    else:
        tiling = Tiling(rows, 32, 256, 4, 3)
    return tiling.fitted(chip, x, weights, loading)


def splits_for(chip: Chip, programs: int, depth: int, loading: Loading = "plain") -> int:
    """Split-K costs a second launch, which only pays where long strips leave the chip idle."""
    sharing, most = _SPLITTING[loading]
    splits = min(sharing * chip.processors // max(programs, 1), depth // _LEAST_SPLIT_DEPTH, most)
    return power_of_two(splits + 1) // 2 or 1


@triton.jit
def _biased(total: tl.tensor, bias: Strided, features: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if bias is not None:
        total += read(bias, (features,), mask)
    return total


@triton.jit(do_not_specialize=["count"])
def _project(
    x: Strided,
    weights: tl.tuple,
    FORMATS: tl.tuple,
    biases: tl.tuple,
    outs: tl.tuple,
    widths: tl.tuple,
    count: tl.tensor,
    depth: tl.tensor,
    span: tl.tensor,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
    DEPTH: tl.constexpr,
    AHEAD: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Each result is [splits, rows, features], and a split covers `span` of the depth."""
    strip, split, rows = tl.program_id(0), tl.program_id(1), tl.arange(0, ROWS)[:, None]
    start, end = split * span, tl.minimum(depth, (split + 1) * span)
    for layer in tl.static_range(len(weights)):
        strips = (widths[layer] + FEATURES - 1) // FEATURES
        if (strip >= 0) & (strip < strips):
            features = strip * FEATURES + tl.arange(0, FEATURES)[None, :]
            is_row, is_feature = rows < count, features < widths[layer]
            prefetch(weights[layer], features, widths[layer], start, end, AHEAD * OVERLAPS)
            begin(OVERLAPS)
            total, _ = products(
                x,
                rows,
                is_row,
                weights[layer],
                None,
                FORMATS[layer],
                features,
                is_feature,
                start,
                end,
                DEPTH,
            )
            total = _biased(total, biases[layer], features, is_feature & (split == 0))
            write(outs[layer], (split, rows, features), total, is_row & is_feature)
        strip -= strips


@triton.jit
def _add_splits(
    parts: Strided,
    out: Strided,
    size: tl.tensor,
    SPLITS: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    begin(OVERLAPS)
    places = tl.program_id(0) * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE], tl.float32)
    for split in tl.static_range(SPLITS):  # in order, where atomics would make runs differ
        total += tl.load(at(parts, (split, places)), places < size)
    write(out, (places,), total, places < size)


def _rows_for(x: Tensor, weights: Sequence[Weight]) -> Tensor:
    # Guards can miss `weight.data = ...`, and some hosts drop them.
    if any(weight.shape[1] != x.shape[-1] for weight in weights):
        raise ArgumentError(f"a weight does not take the {x.shape[-1]} features of its input")
    return as_rows(x)


def linears(x: Tensor, weights: Sequence[Weight], biases: Sequence[Tensor | None]) -> list[Tensor]:
    """`linear` for several layers that read the same input, in one launch."""
    rows = _rows_for(x, weights)
    (count, depth), widths = rows.shape, tuple(weight.shape[0] for weight in weights)
    if count > FEW_ROWS:
        # So many rows pay for widening a packed weight once. It is dropped before the next.
        layers = zip(weights, biases, strict=True)
        results = (F.linear(rows, plain(weight), bias) for weight, bias in layers)
        return [result.contiguous().unflatten(0, x.shape[:-1]) for result in results]
    outs = [x.new_empty((*x.shape[:-1], width)) for width in widths]
    chip, formats, loading = chip_of(x.device), [*map(format_of, weights)], loading_of(*weights)
    tiling = tiling_for(chip, rows, sum(widths), 1, loading)
    strips = sum(blocks(width, tiling.features) for width in widths) if count else 0
    splits = splits_for(chip, strips * len(weights), depth, loading)
    parts = [
        x.new_empty((splits, count, width), dtype=torch.float32)
        if splits > 1
        else out.view(1, count, width)
        for out, width in zip(outs, widths, strict=True)
    ]
    # For several layers, ptxas would rather spill than use registers that nothing else needs.
    limit = {"maxnreg": _REGISTERS} if len(weights) > 1 and chip.overlaps_launches else {}
    span = blocks(depth, splits * tiling.depth) * tiling.depth
    biases = [*biases, None]  # Triton 3.6 loses the strides of those behind the last None
    operands = rows, [*map(bytes_of, weights)], formats, biases, parts, widths, count, depth, span
    launch(_project, (strips, splits), *operands, AHEAD=tiling.ahead, **limit, **tiling.settings())
    for part, out in zip(parts, outs if splits > 1 else (), strict=False):
        grid = (blocks(out.numel(), 256),)
        launch(_add_splits, grid, part.flatten(1), out.view(-1), out.numel(), splits, TILE=256)
    return outs


def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    return linears(x, [weight], [bias])[0]


@triton.jit(do_not_specialize=["count"])
def _project_gated(
    x: Strided,
    weights: tl.tuple,
    FORMAT: tl.tuple,
    biases: tl.tuple,
    out: Strided,
    count: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
    DEPTH: tl.constexpr,
    AHEAD: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    rows = tl.arange(0, ROWS)[:, None]
    features = tl.program_id(0) * FEATURES + tl.arange(0, FEATURES)[None, :]
    is_row, is_feature = rows < count, features < width
    for which in tl.static_range(2):
        prefetch(weights[which], features, width, 0, depth, AHEAD * OVERLAPS)
    begin(OVERLAPS)
    gate, up = products(
        x,
        rows,
        is_row,
        weights[0],
        weights[1],
        FORMAT,
        features,
        is_feature,
        0,
        depth,
        DEPTH,
    )
    gate = _biased(gate, biases[0], features, is_feature)
    up = _biased(up, biases[1], features, is_feature)
    write(out, (rows, features), gated(gate, up, out, ACTIVATION), is_row & is_feature)


@triton.jit
def _activate(
    gate: Strided,
    up: Strided,
    size: tl.tensor,
    ACTIVATION: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    begin(OVERLAPS)
    places = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    mask = places < size
    result = gated(read(gate, (places,), mask), read(up, (places,), mask), gate, ACTIVATION)
    write(gate, (places,), result, mask)


def activate_in_place(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    grid = (blocks(gate.numel(), _TILE),)
    launch(_activate, grid, gate.view(-1), up.view(-1), gate.numel(), activation, TILE=_TILE)
    return gate


def gated_mlp(
    x: Tensor,
    gate_weight: Weight,
    gate_bias: Tensor | None,
    up_weight: Weight,
    up_bias: Tensor | None,
    activation: str,
) -> Tensor:
    weights, biases = (gate_weight, up_weight), (gate_bias, up_bias)
    rows = _rows_for(x, weights)
    (count, depth), width = rows.shape, gate_weight.shape[0]
    # Widening is bound by arithmetic, and gains by twice as many programs.
    if not 0 < count <= FEW_ROWS or loading_of(*weights) != "plain":
        gate, up = linears(x, weights, biases)
        return activate_in_place(gate, up, activation)
    out, chip = x.new_empty((*x.shape[:-1], width)), chip_of(x.device)
    tiling = tiling_for(chip, rows, width, 2, "plain")
    layers = weights, format_of(gate_weight), biases
    operands = rows, *layers, as_rows(out), count, width, depth, activation
    grid = (blocks(width, tiling.features),)
    launch(_project_gated, grid, *operands, AHEAD=tiling.ahead, **tiling.settings())
    return out
