"""Operands of the recurrent ops, and a sequence of steps that drafts and rolls back."""

from typing import NamedTuple

import torch
from hypothesis import strategies as st

from specfx.decode.steps.cache import BatchCache
from specfx.decode.steps.states import STATES
from specfx.ir import ops
from tests.support.operands import random

DRAFTS = 4


class Layer(NamedTuple):
    op: object
    by_token: list  # of a whole text
    others: list

    @torch.inference_mode()
    def new_cache(self, rows):
        given = zip(ops.DEFINITIONS[self.op].formals, (*self.by_token, *self.others), strict=False)
        cache = BatchCache(
            [STATES[self.op](**dict(given))], [99] * rows, DRAFTS, torch.device("cpu")
        )
        for tensor in cache.memory[0]:
            tensor.fill_(torch.nan)
        return cache

    def step(self, run, cache, rows, tokens, drafts=()):
        """`tokens` has a list of places in the text for each row."""
        places = cache.append(rows, [*map(len, tokens)], drafts)
        own = [each[[at for row in tokens for at in row]] for each in self.by_token]
        with torch.inference_mode():
            return run(self.op, *own, *self.others, *cache.memory[0], places)

    def widened(self):
        by_token, others = (
            [x.double() if torch.is_tensor(x) else x for x in each] for each in self[1:]
        )
        return Layer(self.op, by_token, others)


def reference(op, *arguments):
    return op(*arguments)


def convolution(dtype, tokens, channels=20, taps=4, dilation=1, has_bias=True, with_silu=True):
    weight, bias = random([channels, taps], dtype), random([channels], dtype) if has_bias else None
    return Layer(
        ops.short_conv, [random([tokens, channels], dtype)], [weight, bias, dilation, with_silu]
    )


def _heads(dtype, tokens, groups, heads, depth, width):
    query, key = (random([tokens, groups, depth], dtype) * depth**-0.5 for _ in range(2))
    return [random([tokens, heads, width], dtype), query, key]


def delta_rule(dtype, tokens, groups=2, heads=4, depth=8, width=12, is_fine=False, normalises=True):
    gate, beta = -torch.rand(tokens, heads, depth if is_fine else 1), torch.rand(tokens, heads)
    by_token = [*_heads(dtype, tokens, groups, heads, depth, width), gate, beta.to(dtype)]
    return Layer(ops.delta_rule, by_token, [normalises])


def scan(dtype, tokens, groups=2, heads=4, depth=8, width=12, is_fine=False, is_limited=False):
    gates = width if is_fine else 1
    gate = 3 * random([tokens, heads, gates], dtype)
    rates = torch.randn(heads, gates, depth if gates > 1 else 1).mT
    others = [
        None if is_limited else random([heads, gates], dtype),
        rates,
        torch.randn(heads, gates),
    ]
    limits = (0.1, 2.0) if is_limited else (0.0, float("inf"))
    by_token = [*_heads(dtype, tokens, groups, heads, depth, width), gate]
    return Layer(ops.selective_scan, by_token, [*others, *limits])


@st.composite
def layers(draw, op, dtype, tokens, is_small):
    def one_of(*choices):
        return draw(st.sampled_from(choices[: 3 if is_small else None]))

    flags = draw(st.tuples(st.booleans(), st.booleans()))
    if op is ops.short_conv:
        return convolution(
            dtype, tokens, one_of(1, 20, 33, 600), one_of(4, 1, 2), one_of(1, 3), *flags
        )
    groups = one_of(1, 2)
    sizes = groups, groups * one_of(1, 2), one_of(1, 5, 16, 136), one_of(1, 12, 32, 64, 150)
    return (delta_rule if op is ops.delta_rule else scan)(dtype, tokens, *sizes, *flags)
