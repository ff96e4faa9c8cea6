"""The attention that each target takes, and how near it must come to the reference."""

import torch
from hypothesis import strategies as st

from tests.support.operands import assert_near, assert_rounded, dtypes, layouts
from tests.support.targets import CPU, NPU, TRITON


@st.composite
def attention_cases(draw, target):
    """The arguments of `attention_inputs`, and the op's scalars."""

    def one_of(*choices):
        return draw(st.sampled_from(choices))

    most_new, most_heads = (20, 2) if target is TRITON else (30, 3)
    span = st.tuples(st.integers(0, 300), st.integers(1, most_new))
    if target is NPU:
        span = st.tuples(st.integers(0, 70), st.integers(1, 9))  # steps, which read pages
        dtype, softcap = one_of(torch.bfloat16, torch.float16), 0.0
        group, depth, width = draw(st.integers(1, 4)), 16, 16
    else:
        dtype, softcap = draw(dtypes), one_of(0.0, 2.0, 50.0)
        group, depth, width = one_of(1, 2, 3, 7, 32), one_of(1, 2, 12, 64, 80), one_of(5, 64, 96)
    spans = draw(st.lists(span, min_size=1, max_size=3))
    if target is TRITON and group == 32:  # a program for each token
        spans = [(old, 1 + new % 3) for old, new in spans]
    sizes = dtype, spans, draw(st.integers(1, most_heads)), group, depth, width, draw(layouts)
    return sizes, (0.3 if target is NPU else depth**-0.5, one_of(0, 0, 1, 4, 5, 50, 100), softcap)


def widened(arguments):
    """Copies in float64, which a call's writes to the caches do not reach."""
    return [x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in arguments]


def assert_attended(target, op, actual, ours, wide):
    """`ours` are the operands after the kernel's call, and `wide` are those from before it."""
    magnitudes = [*wide[:2], wide[2].abs(), wide[3].clone(), wide[4].abs(), *wide[5:]]
    exact = op(*wide)
    if target is CPU:
        assert_rounded(actual, exact)
    elif target is NPU:
        assert_near(actual, exact)
    else:  # tensor cores take the weights in the values' dtype, which rounds each term of the sum
        allowed = torch.finfo(actual.dtype).eps / 2 * (exact.abs() + op(*magnitudes)) + 2e-5
        assert ((actual - exact).abs() <= allowed).all()
    torch.testing.assert_close(widened(ours[3:5]), wide[3:5], rtol=0, atol=0, equal_nan=True)


def check_attention(target, op, *arguments):
    wide = widened(arguments)
    assert_attended(target, op, target.kernel(op, *arguments), arguments, wide)
