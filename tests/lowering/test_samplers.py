"""The samplers against the references, which sort, in every lowering."""

from functools import partial

import torch
from hypothesis import strategies as st

import specfx
from specfx.ir import ops
from tests.support.devices import LARGE_VOCABULARY, quiet_interpreter
from tests.support.operands import DTYPES, layouts, sampler_settings, seeds, some_logits
from tests.support.targets import NPU, TRITON, slow_in_triton, with_draws

pytestmark = quiet_interpreter
kinds = st.sampled_from(["plain", "flat", "steep", "tied", "masked", "rising"])


def logits_and_settings(target, draw):
    rows, large, dtypes = 24, [1024, 4099], [*DTYPES, torch.float64]
    if target is TRITON:
        rows, large = 3 if target.device == "cpu" else rows, [1024, LARGE_VOCABULARY]
    if target is NPU:
        rows, large, dtypes = draw(st.integers(1, 4)), [2, 9, 1500], DTYPES
    size = draw(st.integers(1, 300) | st.sampled_from(large))
    logits = some_logits(rows, size, draw(st.sampled_from(dtypes)), draw(layouts), draw(kinds))
    settings = _, _, top_p, _ = sampler_settings(rows, size)
    if target is NPU:
        top_p[top_p == 0.9999999] = 0.99  # which float32 tells from 1
    return logits, settings


@slow_in_triton
@with_draws(ops.filter_logits, ops.sample, triton=24)
def test_they_keep_and_draw_what_the_sort_does(target, draw):
    logits, settings = logits_and_settings(target, draw)
    before, noise = logits.clone(), torch.randint(-(2**63), 2**63 - 1, (2, len(logits)))
    ties = draw(st.booleans()), draw(st.booleans())
    stream = draw(seeds | seeds.map(lambda seed: 2**31 - 1 - seed))
    for op, rest in ((ops.filter_logits, ties), (ops.sample, (*noise, stream))):
        arguments = logits, *settings, *rest
        assert torch.equal(target.kernel(op, *arguments), op(*arguments))
    assert torch.equal(logits, before)


def public(target, function, logits, *arguments, **named):
    arguments = [x.to(target.device) if torch.is_tensor(x) else x for x in (logits, *arguments)]
    return function(*arguments, **named, lowering=target.lowering.name).cpu()


@slow_in_triton
@with_draws(triton=2)
def test_so_do_the_public_functions(target, draw):
    logits, settings = logits_and_settings(target, draw)
    given = dict(zip(("temperature", "top_k", "top_p", "min_p"), settings, strict=True))
    for function in (specfx.filter_logits, partial(specfx.sample, seed=draw(seeds), position=3)):
        expected = function(logits, **given, lowering="reference")
        assert torch.equal(public(target, function, logits, **given), expected)


def test_a_bad_row_is_marked_and_an_infinite_logit_wins(target):
    logits = torch.tensor([[0, torch.nan, 1], [-torch.inf] * 3, [0, torch.inf, 1]])
    assert public(target, specfx.sample, logits, top_p=0.5).tolist() == [-1, -1, 1]


def test_a_long_row_that_is_bad_is_flagged_and_not_filtered(target):
    logits = torch.randn(4, 1100)
    logits[1, -1], logits[2], logits[3, 1:] = torch.nan, -torch.inf, -torch.inf
    logits[3, 0], top_p = torch.inf, torch.full([4], 0.9)
    drawn = public(target, specfx.sample, logits, 1, 9, top_p, seed=3)
    assert drawn.tolist() == [specfx.sample(logits[:1], 1, 9, 0.9, seed=3), -1, -1, -1]
    kept = public(target, specfx.filter_logits, logits, 9, top_p)
    torch.testing.assert_close(kept[1:], logits[1:], equal_nan=True)
