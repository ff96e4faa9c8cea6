"""Apply each row's cut: mask the logits, or draw a token with the noise of `specfx.ir.noise`."""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from specfx.ir.sampling import BAD_ROW, RANGES
from specfx.lowering.triton.cuts import TILE, find_cuts, logits_at, order_of, own_span
from specfx.lowering.triton.elements import INF, LAST, Strided, at, begin, narrowed
from specfx.lowering.triton.launching import launch
from specfx.lowering.triton.selection import gaps, is_ahead

_BAD_ROW = tl.constexpr(BAD_ROW)
_LOGITS_AT_ONCE = 1 << 25  # the lists take 16 bytes for each

# With 52 random bits, the logarithm of a wait lies between -37 and 3.7.
_SLOWEST_WAIT = tl.constexpr(4.0)
_HOPELESS_GAP = tl.constexpr(41.0)


def _in_batches(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    rows, size = tensors[0].shape
    step = max(1, _LOGITS_AT_ONCE // max(size, TILE.value))
    for first in range(0, rows, step):
        yield tensors if rows <= step else tuple(each[first : first + step] for each in tensors)


@triton.jit
def _own_cut(bounds: Strided, tallies: Strided) -> tl.tuple:
    row = tl.program_id(0)
    return tl.load(at(bounds, (row, 1))), tl.load(at(tallies, (row, 1)))


@triton.jit
def _mask(
    logits: Strided,
    out: Strided,
    bounds: Strided,
    tallies: Strided,
    size: tl.tensor,
    FAVOURS_HIGH_IDS: tl.constexpr,
    PARTS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    begin(OVERLAPS)
    cut = _own_cut(bounds, tallies)
    start, end = own_span(size, PARTS)
    for offset in range(start, end, TILE):
        ids = offset + tl.arange(0, TILE)
        values = logits_at(logits, ids, end)
        is_dropped = is_ahead(cut, (values, order_of(ids, size, FAVOURS_HIGH_IDS)))
        values = narrowed(tl.where(is_dropped, -INF, values), out[0].dtype.element_ty)
        tl.store(at(out, (tl.program_id(0), ids)), values, ids < end)


def filter_logits(
    logits: Tensor, keeps_ties: bool, favours_high_ids: bool, **given: Tensor
) -> Tensor:
    out = logits.new_empty(logits.shape)
    for rows, result, *settings in _in_batches(logits, out, *map(given.__getitem__, RANGES)):
        cuts = find_cuts(rows, settings, keeps_ties, favours_high_ids)
        operands = rows, result, cuts.bounds, cuts.tallies, rows.shape[1], favours_high_ids
        launch(_mask, (len(rows), cuts.parts), *operands, cuts.parts)
    return out


@triton.jit
def _words(key: tl.tuple, quads: tl.tensor, lanes: tl.tensor, PLANE: tl.constexpr) -> tl.tensor:
    """32 random bits for token `4 * quads + lanes`. `key` is the seed, position and stream."""
    seed, position, stream = key
    zeros = tl.zeros(quads.shape, tl.uint32)
    a, b, c, d = tl.philox(
        seed,
        quads.to(tl.uint32),
        zeros + position.to(tl.uint32),
        zeros + (position >> 32).to(tl.uint32),
        zeros + (2 * stream.to(tl.int64) + PLANE).to(tl.uint32),
    )
    return tl.where(lanes < 2, tl.where(lanes == 0, a, b), tl.where(lanes == 2, c, d))


@triton.jit
def _log_wait(key: tl.tuple, token: tl.tensor) -> tl.tensor:
    high = _words(key, token // 4, token % 4, 0).to(tl.int64)
    low = _words(key, token // 4, token % 4, 1).to(tl.int64)
    uniform = ((high << 20 | low >> 12).to(tl.float64) + 0.5) * 2.0**-52
    return tl.log(-tl.log(1 - uniform))  # that difference is exact


@triton.jit(do_not_specialize=["stream"])
def _draw(
    logits: Strided,
    out: Strided,
    temperatures: Strided,
    seeds: Strided,
    positions: Strided,
    bounds: Strided,
    tallies: Strided,
    finishers: Strided,
    size: tl.tensor,
    stream: tl.tensor,
    PARTS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """A race. A wait is at least its uniform number, which rules out most tokens in float32."""
    begin(OVERLAPS)
    row, part, cut = tl.program_id(0), tl.program_id(1), _own_cut(bounds, tallies)
    key = (tl.load(at(seeds, (row,))), tl.load(at(positions, (row,))), stream)
    scaling = (tl.load(at(bounds, (row, 0))), 1 / tl.abs(tl.load(at(temperatures, (row,)))))
    record, winner = tl.full((), _SLOWEST_WAIT, tl.float64), tl.full((), LAST, tl.int32)
    start, end = own_span(size, PARTS)
    for offset in range(start, end, TILE):
        quads, lanes = offset // 4 + tl.arange(0, TILE // 4)[:, None], tl.arange(0, 4)[None, :]
        values, ids = logits_at(logits, 4 * quads + lanes, end), (4 * quads + lanes).to(tl.int32)
        handicaps = gaps(values, scaling).to(tl.float32)
        runs = ~is_ahead(cut, (values, ids)) & (handicaps < _HOPELESS_GAP)
        if tl.max(runs.to(tl.int32)) > 0:
            uniform = _words(key, quads, lanes, 0).to(tl.float32) * 2.0**-32
            earliest = tl.where(runs, handicaps + tl.log(uniform) - 1e-4, INF)
            soonest = tl.min(earliest)
            while soonest <= record:
                token = tl.min(tl.where(earliest == soonest, ids, LAST))
                time = gaps(logits_at(logits, token, end), scaling) + _log_wait(key, token)
                wins = (time < record) | ((time == record) & (token < winner))
                record, winner = tl.where(wins, time, record), tl.where(wins, token, winner)
                earliest = tl.where(ids == token, INF, earliest)
                soonest = tl.min(earliest)

    tl.store(at(finishers, (row, 0, part)), record)
    tl.store(at(finishers, (row, 1, part)), winner)
    tl.debug_barrier()
    if tl.atomic_add(at(tallies, (row, 2)), 1, sem="acq_rel") == PARTS - 1:  # the last to finish
        times = tl.load(at(finishers, (row, 0, tl.arange(0, PARTS))), volatile=True)
        tokens = tl.load(at(finishers, (row, 1, tl.arange(0, PARTS))), volatile=True)
        first = tl.min(tl.where(times == tl.min(times), tokens.to(tl.int32), LAST))
        tl.store(at(out, (row,)), tl.where(first == LAST, _BAD_ROW, first))


def sample(logits: Tensor, seed: Tensor, position: Tensor, stream: int, **given: Tensor) -> Tensor:
    out = logits.new_empty(logits.shape[:1], dtype=torch.int64)
    batches = _in_batches(logits, out, seed, position, *map(given.__getitem__, RANGES))
    for rows, result, seeds, positions, *settings in batches:
        cuts = find_cuts(rows, settings, keeps_ties=False, favours_high_ids=False)
        finishers = cuts.bounds.new_empty((len(rows), 2, cuts.parts))
        operands = rows, result, settings[0], seeds, positions, cuts.bounds, cuts.tallies, finishers
        launch(_draw, (len(rows), cuts.parts), *operands, rows.shape[1], stream, cuts.parts)
    return out
