"""Attention against its reference, in every lowering."""

import pytest
import torch

from specfx.ir import ops
from tests.support.attending import attention_cases, check_attention
from tests.support.devices import quiet_interpreter
from tests.support.operands import DTYPES, attention_inputs, block_inputs
from tests.support.targets import NPU, TRITON, slow_in_triton, with_draws

pytestmark = quiet_interpreter


def capacities(target):
    """An NPU reads whole pages. Two sequences of the last capacity share one."""
    return (None, 768, 768 + 64) if target is NPU else (None,)


@slow_in_triton
@with_draws(ops.cached_attention, triton=10, npu=20)
def test_cached_attention(target, draw):
    sizes, scalars = draw(attention_cases(target))
    for capacity in capacities(target):
        check_attention(target, ops.cached_attention, *attention_inputs(*sizes, capacity), *scalars)


@slow_in_triton
@with_draws(ops.block_attention, triton=4, npu=20)
def test_block_attention(target, draw):
    sizes, (scale, *_) = draw(attention_cases(target))
    for capacity in capacities(target):
        check_attention(target, ops.block_attention, *block_inputs(*sizes, capacity), scale)


@pytest.mark.parametrize("dtype", DTYPES)
def test_blocks_after_a_long_an_empty_and_a_short_context(target, dtype):
    if target is NPU and dtype == torch.float32:
        pytest.skip("it declines float32")
    inputs = block_inputs(dtype, [(70, 6), (0, 9), (3, 1)])
    check_attention(target, ops.block_attention, *inputs, 0.25)


def test_a_prompt_beside_a_step(target):
    """Triton does not split the context of so many queries."""
    inputs = attention_inputs(torch.bfloat16, [(0, 140), (60, 3)], cache_heads=1)
    check_attention(target, ops.cached_attention, *inputs, 0.25, 0, 0.0)


@pytest.mark.parametrize("window", [0, 21])
def test_a_token_has_the_same_bits_alone_and_among_drafts(target, window):
    if target is NPU:
        pytest.skip("the vendor does not promise it")
    cases = [(torch.bfloat16, [(125, 6), (3, 2)], (0, 2, 5, 7))]
    if target is not TRITON:  # where it holds only in a small step
        cases += [(dtype, [(70, 15), (3, 2)], range(17)) for dtype in DTYPES]
    for dtype, spans, tokens in cases:
        inputs, scalars = attention_inputs(dtype, spans), (0.25, window, 0.0)
        together = target.kernel(ops.cached_attention, *inputs, *scalars)
        for token in tokens:
            own = [t if i in (3, 4) else t[token : token + 1] for i, t in enumerate(inputs)]
            alone = target.kernel(ops.cached_attention, *own, *scalars)
            assert torch.equal(alone[0], together[token])
