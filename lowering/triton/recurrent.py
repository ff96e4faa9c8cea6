"""Short convolutions and recurrences. No launch depends on the places, so a step can be replayed.

A program of a recurrence keeps some columns of one head's state in registers, and takes the tokens
of one sequence one by one. A token whose row is not among the states gets NaN.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from specfx.ir.ops import recurrent
from specfx.lowering.triton.elements import Strided, activated, at, begin, read, rounded, write
from specfx.lowering.triton.launching import blocks, launch, power_of_two

_ROW, _POSITION, _BASE, _SETTLED, _NORM_EPS = (
    tl.constexpr(getattr(recurrent, name))
    for name in ("ROW", "POSITION", "BASE", "SETTLED", "NORM_EPS")
)
_CHANNELS = 512  # in a program of a convolution
_STATE_TILE = 2048  # elements, or 16 registers of each thread


@triton.jit
def _row_of(places: Strided, token: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Beyond the step it is one that no token has."""
    return tl.load(at(places, (token, _ROW)), (token >= 0) & (token < count), -(2**62))


@triton.jit(do_not_specialize=["count", "rows", "length"])
def _convolve(
    x: Strided,
    weight: Strided,
    bias: Strided,
    history: Strided,
    places: Strided,
    out: Strided,
    count: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    WITH_SILU: tl.constexpr,
    CHANNELS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    begin(OVERLAPS)
    token, channels = tl.program_id(0), tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    row, position = _row_of(places, token, count), tl.load(at(places, (token, _POSITION)))
    mask, has_state = channels < width, (row >= 0) & (row < rows)
    total = tl.zeros([CHANNELS], tl.float32)
    for tap in tl.static_range(TAPS):
        back = (TAPS - 1 - tap) * DILATION
        is_fresh = _row_of(places, token - back, count) == row
        is_kept = has_state & ~is_fresh & (position >= back)
        inputs = read(x, (token - back, channels), mask & is_fresh)
        inputs += read(history, (row, (position - back) % length, channels), mask & is_kept)
        total += inputs * read(weight, (channels, tap), mask)
    if bias is not None:
        total += read(bias, (channels,), mask)
    if WITH_SILU:
        total = activated(rounded(total, out), "silu")
    write(out, (token, channels), tl.where(has_state, total, float("nan")), mask)


@triton.jit(do_not_specialize=["count", "rows", "length"])
def _remember(
    x: Strided,
    history: Strided,
    places: Strided,
    count: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Of the tokens that share a place in the history, the last one takes it."""
    begin(OVERLAPS)
    token, channels = tl.program_id(0), tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    row, position = _row_of(places, token, count), tl.load(at(places, (token, _POSITION)))
    is_last = _row_of(places, token + length, count) != row
    mask = (channels < width) & is_last & (row >= 0) & (row < rows) & (position >= 0)
    write(history, (row, position % length, channels), read(x, (token, channels), mask), mask)


def short_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dilation: int,
    with_silu: bool,
    history: Tensor,
    places: Tensor,
) -> Tensor:
    out, channels = x.new_empty(x.shape), min(_CHANNELS, power_of_two(x.shape[1]))
    grid, sizes = (len(x), blocks(x.shape[1], channels)), (len(x), *history.shape)
    constants = weight.shape[1], dilation, with_silu, channels
    launch(_convolve, grid, x, weight, bias, history, places, out, *sizes, *constants)
    launch(_remember, grid, x, history, places, *sizes, channels)
    return out


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """For a small y, 1 + y has lost most of y's digits."""
    y = tl.exp(-tl.abs(x))
    series = y * (1 + y * (y * (1 / 3 - y / 4) - 0.5))
    return tl.where(x < 0, 0.0, x) + tl.where(y < 0.03, series, tl.log(1 + y))


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x) + _NORM_EPS)


@triton.jit(do_not_specialize=["count", "rows", "length"])
def _recur(
    out: Strided,
    by_token: tl.tuple,
    beta: Strided,
    gate_bias: Strided,
    log_rates: Strided,
    skip: Strided,
    state: Strided,
    log: Strided,
    places: Strided,
    count: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    least: tl.tensor,
    most: tl.tensor,
    SIZES: tl.constexpr,
    GROUP: tl.constexpr,
    NORMALISES: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """The delta rule if there is a `beta`, or else the scan. SIZES are depth, width and gates.

    There is a program for every token, but only a sequence's first ones have work.
    """
    begin(OVERLAPS)
    x, query, key, gate = by_token
    token, head, row = tl.program_id(0), tl.program_id(1), _row_of(places, tl.program_id(0), count)
    if _row_of(places, token - 1, count) == row:
        return
    first, settled = tl.load(at(places, (token, _POSITION))), tl.load(at(places, (token, _SETTLED)))
    position = tl.load(at(places, (token, _BASE)))
    has_state = (row >= 0) & (row < rows) & (position >= 0) & (position <= first)
    depth = tl.arange(0, DEPTH)[:, None]
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_depth, is_width = depth < SIZES[0], columns < SIZES[1]
    if SIZES[2] == 1:
        gates = tl.zeros([1, 1], tl.int32)
    elif beta is None:
        gates = columns
    else:
        gates = depth
    is_gate, is_state = gates < SIZES[2], is_depth & is_width & has_state
    rates = 1.0
    if beta is None:
        rate_rows = gates if SIZES[2] == 1 else depth
        rates = -tl.exp(read(log_rates, (head, rate_rows, gates), (rate_rows < SIZES[0]) & is_gate))
    current = read(state, (row, head, depth, columns), is_state & (position > 0))
    current = tl.where(has_state, current, float("nan"))
    position = tl.where(has_state, position, first)

    while (position < first) | (_row_of(places, token, count) == row):
        entry = (row, position % length, head)
        if position < first:
            keys = read(log, entry + (depth,), is_depth)
            update = read(log, entry + (SIZES[0] + columns,), is_width)
            steps = read(log, entry + (SIZES[0] + SIZES[1] + gates,), is_gate)
        else:
            keys = read(key, (token, head // GROUP, depth), is_depth)
            update = read(x, (token, head, columns), is_width)
            steps = read(gate, (token, head, gates), is_gate)
            if NORMALISES:
                keys = _unit(keys)
            if beta is None:
                if gate_bias is not None:
                    steps += read(gate_bias, (head, gates), is_gate)
                steps = tl.clamp(_softplus(steps), least, most, tl.PropagateNan.ALL)
                update *= steps
            else:
                held = tl.sum(current * (keys * tl.exp(steps)), 0, keep_dims=True)
                update = (update - held) * tl.load(at(beta, (token, head))).to(tl.float32)
        # One spelling for replayed tokens and new ones, so that they round alike.
        current = tl.fma(keys, update, current * tl.exp(steps * rates))
        if position >= first:
            queries = read(query, (token, head // GROUP, depth), is_depth)
            if NORMALISES:
                queries = _unit(queries)
            result = tl.sum(tl.where(is_depth, current * queries, 0.0), 0, keep_dims=True)
            if beta is None:
                inputs = read(x, (token, head, columns), is_width)
                result += inputs * read(skip, (head, gates), is_gate)
            else:
                result *= SIZES[0] ** -0.5
            write(out, (token, head, columns), result, is_width)
            is_draft = has_state & (position >= settled)  # all programs of a head log the same key
            write(log, entry + (depth,), keys, is_depth & is_draft)
            write(log, entry + (SIZES[0] + columns,), update, is_width & is_draft)
            write(log, entry + (SIZES[0] + SIZES[1] + gates,), steps, is_gate & is_draft)
            token += 1
        position += 1
        has_ended = (position > first) & (_row_of(places, token, count) != row)
        if (position == settled) | (has_ended & (position < settled)):
            write(state, (row, head, depth, columns), current, is_state)


def recurrence(
    x: Tensor, query: Tensor, key: Tensor, gate: Tensor, state: Tensor, log: Tensor, **rest: Any
) -> Tensor:
    """`delta_rule` or `selective_scan`."""
    (rows, heads, depth, width), out = state.shape, x.new_empty(x.shape)
    padded = power_of_two(depth)
    columns = min(power_of_two(width), max(8, _STATE_TILE // padded))
    launch(
        _recur,
        (len(x), heads, blocks(width, columns)),
        *(out, (x, query, key, gate), *map(rest.get, ("beta", "gate_bias", "log_rates", "skip"))),
        *(state, log, rest["places"], len(x), rows, log.shape[1]),
        *(rest.get("least", 0.0), min(rest.get("most", 0.0), 3e38)),
        SIZES=(depth, width, gate.shape[2]),
        GROUP=heads // key.shape[1],
        NORMALISES=rest.get("normalises", False),
        DEPTH=padded,
        COLUMNS=columns,
    )
    return out
