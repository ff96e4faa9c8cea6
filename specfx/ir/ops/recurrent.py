"""Layers that carry a state from token to token, over the packed tokens of several sequences.

`places` has four numbers for each token, and may lie on the host:

- its `row`, which picks its sequence's state. A row's tokens follow each other, in order;
- its `position` in that sequence;
- the `base`, which is how many tokens the state has taken in, if the step starts with this one;
- how many tokens are `settled`, and so will never be taken back.

A state takes in settled tokens only. Each later one leaves an entry in a `log`, from which the next
step replays the tokens between the base and its own first one. So to undo a draft is to start at an
earlier position. Position p has entry p modulo the log's length, and no step may write an entry
that it replays. Tokens are taken one by one, so a token's result does not depend on its step.
"""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from specfx.ir.ops.definition import (
    DTYPES,
    INDEX,
    MISFIT,
    OpDef,
    accumulation_dtype,
    define,
    like_x,
    misfit,
    misfit_if,
)

ROW, POSITION, BASE, SETTLED, PLACE_COLUMNS = range(5)
NORM_EPS = 1e-6  # of the delta rule's queries and keys


class _Run(NamedTuple):
    """The tokens of one sequence in a step."""

    tokens: range
    row: int
    position: int
    base: int
    settled: int


def _runs(places: Tensor) -> Iterator[_Run]:
    done = 0
    for _, group in groupby(places.tolist(), key=lambda place: place[ROW]):
        first, *others = group
        tokens = range(done, done := done + 1 + len(others))
        yield _Run(tokens, *first)


def _short_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dilation: int,
    with_silu: bool,
    history: Tensor,
    places: Tensor,
) -> Tensor:
    """A causal convolution of each channel by itself, which sees zeros before a sequence's start.

    x is [tokens, channels] and weight is [channels, taps]. `history` is [rows, length, channels],
    and holds a sequence's last inputs, each at its position modulo that length.
    """
    reach, length, out = (weight.shape[1] - 1) * dilation, history.shape[1], like_x(x)
    wide = accumulation_dtype(x.dtype)
    for tokens, row, position, *_ in _runs(places):
        own, count = x[tokens.start : tokens.stop], len(tokens)
        span = torch.arange(position - reach, position + count, device=x.device)
        earlier = history[row, span[:reach] % length].where(span[:reach, None] >= 0, 0)
        inputs = torch.cat([earlier, own]).to(wide)
        total = sum(inputs[at * dilation :][:count] * tap for at, tap in enumerate(weight.t()))
        out[tokens.start : tokens.stop] = total if bias is None else total + bias
        history[row, span[reach:][-length:] % length] = own[-length:]
    return F.silu(out) if with_silu else out


def _check_conv(x: Tensor, weight: Tensor, history: Tensor, **rest: Any) -> str | None:
    if (x.ndim, weight.ndim, history.ndim) != (2, 2, 3):
        return MISFIT
    (tokens, channels), taps = x.shape, weight.shape[1]
    return misfit_if(
        weight.shape[0] != channels,
        history.shape[2] != channels,
        taps < 1 or rest["dilation"] < 1,
        history.shape[1] < max(1, (taps - 1) * rest["dilation"]),
        misfit(rest["bias"], channels),
        misfit(rest["places"], tokens, PLACE_COLUMNS),
    )


def _recur(
    queries: Tensor,
    entry_of: Callable[[int, Tensor], list[Tensor]],
    decay_of: Callable[[Tensor], Tensor],
    state: Tensor,
    log: Tensor,
    places: Tensor,
) -> Tensor:
    """For each head and token: state = state * decay + key x update, and then query . state.

    `state` is [rows, heads, depth, width], and `log` is [rows, length, heads, entry]. An entry has
    the key, the update, and the gate from which the decay follows.
    """
    _, heads, depth, width = state.shape
    out, parts = state.new_empty((len(queries), heads, width)), [depth, depth + width]
    for tokens, row, first, base, settled in _runs(places):
        current = state[row] if base else torch.zeros_like(state[row])
        for position in range(base, first + len(tokens)):
            token, logged = tokens.start + position - first, log[row, position % log.shape[1]]
            entry = logged if position < first else torch.cat(entry_of(token, current), -1)
            key, update, gate = entry.tensor_split(parts, -1)
            current = (current * decay_of(gate)).addcmul_(key[:, :, None], update[:, None])
            if position >= first:
                out[token] = (queries[token, :, None] @ current)[:, 0]
            if position >= max(first, settled):
                logged.copy_(entry)
            if position + 1 == min(settled, first + len(tokens)):
                state[row] = current
    return out


def _by_head(grouped: Tensor, state: Tensor) -> Tensor:
    return grouped.to(state.dtype).repeat_interleave(state.shape[1] // grouped.shape[1], 1)


def _delta_rule(
    x: Tensor,
    query: Tensor,
    key: Tensor,
    gate: Tensor,
    beta: Tensor,
    normalises: bool,
    state: Tensor,
    log: Tensor,
    places: Tensor,
) -> Tensor:
    """The gated delta rule: a state decays, and what it holds for the key moves towards x.

    x is [tokens, heads, width], and `beta`, the size of that move, is [tokens, heads]. Query and
    key are [tokens, groups of heads, depth], and the op `normalises` them to a length of 1. `gate`
    is the decay's logarithm: [tokens, heads, 1], or one for each of a key's features.
    """
    queries, keys, gates = (_by_head(each, state) for each in (query, key, gate))
    if normalises:
        queries, keys = (y * ((y * y).sum(-1, True) + NORM_EPS).rsqrt() for y in (queries, keys))

    def entry_of(token: int, current: Tensor) -> list[Tensor]:
        held = ((keys[token] * gates[token].exp())[:, None] @ current)[:, 0]
        return [keys[token], (x[token] - held) * beta[token, :, None], gates[token]]

    queries = queries * key.shape[-1] ** -0.5
    return _recur(queries, entry_of, lambda g: g.exp()[..., None], state, log, places).to(x.dtype)


def _selective_scan(
    x: Tensor,
    query: Tensor,
    key: Tensor,
    gate: Tensor,
    gate_bias: Tensor | None,
    log_rates: Tensor,
    skip: Tensor,
    least: float,
    most: float,
    state: Tensor,
    log: Tensor,
    places: Tensor,
) -> Tensor:
    """Mamba's and Mamba2's scan. Their papers call query, key and skip C, B and D.

    The time step is softplus(gate + gate_bias), kept between `least` and `most`. Over it the state
    decays at exp(log_rates) and takes in x. x is [tokens, heads, width], and query and key are
    [tokens, groups of heads, depth]. In Mamba2, gate is [tokens, heads, 1], its bias and `skip` are
    [heads, 1], and the rates [heads, 1, 1]. In Mamba, those 1s are the width, and depth and width.
    """
    queries, keys, steps, inputs = (_by_head(each, state) for each in (query, key, gate, x))
    steps = F.softplus(steps if gate_bias is None else steps + gate_bias).clamp(least, most)
    rates = -log_rates.to(state.dtype).exp()

    def entry_of(token: int, _: Tensor) -> list[Tensor]:
        return [keys[token], inputs[token] * steps[token], steps[token]]

    out = _recur(queries, entry_of, lambda step: (step[:, None] * rates).exp(), state, log, places)
    return (out + inputs * skip).to(x.dtype)


def _check_recurrence(
    x: Tensor, query: Tensor, key: Tensor, gate: Tensor, state: Tensor, log: Tensor, **rest: Any
) -> str | None:
    if [each.ndim for each in (x, key, gate, state, log)] != [3, 3, 3, 4, 4]:
        return MISFIT
    (tokens, heads, width), (_, groups, depth), gates = x.shape, key.shape, gate.shape[2]
    is_fine = gates != 1
    return misfit_if(groups == 0, depth == 0, log.shape[1] == 0) or misfit_if(
        heads % groups != 0,
        is_fine & (gates != (depth if "beta" in rest else width)),
        misfit(query, tokens, groups, depth) or misfit(key, tokens, groups, depth),
        misfit(gate, tokens, heads, gates) or misfit(rest.get("beta"), tokens, heads),
        misfit(rest.get("gate_bias"), heads, gates) or misfit(rest.get("skip"), heads, gates),
        misfit(rest.get("log_rates"), heads, depth if is_fine else 1, gates),
        misfit(state, log.shape[0], heads, depth, width),
        misfit(log, *log.shape[:2], heads, depth + width + gates),
        misfit(rest["places"], tokens, PLACE_COLUMNS),
    )


short_conv = define(
    OpDef(_short_conv, like_x, _check_conv, {"places": INDEX}, mutates=("history",), waits=True)
)
_DTYPES = {
    **dict.fromkeys(("query", "key", "gate", "beta", "gate_bias", "log_rates", "skip"), DTYPES),
    **dict.fromkeys(("state", "log"), (torch.float32,)),
    "places": INDEX,
}
delta_rule, selective_scan = (
    define(OpDef(each, like_x, _check_recurrence, _DTYPES, mutates=("state", "log"), waits=True))
    for each in (_delta_rule, _selective_scan)
)
