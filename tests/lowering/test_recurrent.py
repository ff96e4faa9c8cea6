"""Convolutions and recurrences against their references, in every lowering that has them."""

import pytest
import torch
from hypothesis import strategies as st

import specfx
from specfx.ir import ops
from tests.support import recurrences
from tests.support.devices import quiet_interpreter
from tests.support.operands import assert_near, dtypes
from tests.support.recurrences import DRAFTS, layers, reference
from tests.support.targets import CPU, INSTRUCTION_SETS, NPU, TRITON, with_draws

pytestmark = quiet_interpreter
on_kernels = pytest.mark.parametrize("target", [*INSTRUCTION_SETS, "triton"], indirect=True)
KINDS = {
    "convolution": recurrences.convolution,
    "delta rule": recurrences.delta_rule,
    "scan": recurrences.scan,
    "scan by channel": lambda *given: recurrences.scan(*given, 1, 1, is_fine=True),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def check_two_steps(target, draw, op):
    """The second one replays some drafts of the first, and has its rows in the other order."""
    layer = draw(layers(op, draw(dtypes), 24, is_small=target is TRITON))
    counts = draw(st.tuples(*[st.integers(1, 4 if target is TRITON else 12)] * 2))
    drafts = [draw(st.integers(0, min(count, DRAFTS))) for count in counts]
    kept = [count - draw(st.integers(0, own)) for count, own in zip(counts, drafts, strict=True)]
    results = []
    for own, run in ((layer, target.kernel), (layer.widened(), reference)):
        cache, tokens = own.new_cache(3), [[*range(counts[0])], [*range(12, 12 + counts[1])]]
        first = own.step(run, cache, [2, 0], tokens, drafts)
        cache.roll_back([2, 0], kept)
        results.append(torch.cat([first, own.step(run, cache, [0, 2], [[5, 6], [20]], [1, 0])]))
        assert all(tensor[1].isnan().all() for tensor in cache.memory[0])
    assert_near(*results)


@on_kernels
@with_draws(ops.short_conv, cpu=30, triton=5)
def test_short_conv(target, draw):
    check_two_steps(target, draw, ops.short_conv)


@on_kernels
@with_draws(ops.delta_rule, cpu=30, triton=4)
def test_delta_rule(target, draw):
    check_two_steps(target, draw, ops.delta_rule)


@on_kernels
@with_draws(ops.selective_scan, cpu=30, triton=4)
def test_selective_scan(target, draw):
    check_two_steps(target, draw, ops.selective_scan)


@each_kind
@pytest.mark.parametrize(
    "target", [*INSTRUCTION_SETS, pytest.param("triton", marks=pytest.mark.sweep)], indirect=True
)
def test_a_token_has_the_same_bits_whatever_was_drafted_and_undone(target, kind):
    """Each round keeps one draft more than the last. The rejected ones are NaN."""
    layer, wrong = KINDS[kind](torch.float32, 19), 18
    layer.by_token[0][wrong] = torch.nan
    expected = layer.step(target.kernel, layer.new_cache(1), [0], [[*range(wrong)]])
    cache, done = layer.new_cache(1), 0
    for kept in (*range(DRAFTS + 1), 2):
        tokens = [*range(done, done + 1 + kept), *[wrong] * (DRAFTS - kept)]
        out = layer.step(target.kernel, cache, [0], [tokens], [DRAFTS])
        assert torch.equal(out[: 1 + kept], expected[done : done + 1 + kept])
        cache.roll_back([0], [done := done + 1 + kept])
    assert done == wrong


@each_kind
def test_the_reference_undoes_drafts_of_several_steps_as_a_drafter_needs(kind):
    layer = KINDS[kind](torch.float64, 12).widened()
    expected = layer.step(reference, layer.new_cache(1), [0], [[*range(8)]])
    cache = layer.new_cache(1)
    layer.step(reference, cache, [0], [[0, 1, 2]])
    for token in (3, 4, 10, 11):
        layer.step(reference, cache, [0], [[token]], [1])
    cache.roll_back([0], [5])
    torch.testing.assert_close(layer.step(reference, cache, [0], [[5, 6, 7]]), expected[5:])


@each_kind
@pytest.mark.parametrize("target", ["avx2", "triton"], indirect=True)
def test_a_row_beyond_the_states_reaches_no_memory(target, kind):
    layer = KINDS[kind](torch.float32, 2)
    operands = *layer.by_token, *layer.others, *layer.new_cache(1).memory[0]
    places = torch.tensor([[1 << 40, 0, 0, 2], [1 << 40, 1, 1, 2]])
    with torch.inference_mode():
        if target is CPU:
            with pytest.raises(specfx.ArgumentError, match="outside its cache"):
                target.kernel(layer.op, *operands, places)
        else:
            assert target.kernel(layer.op, *operands, places).isnan().all()


@each_kind
def test_an_npu_declines_them_by_name(kind):
    layer = KINDS[kind](torch.bfloat16, 2)
    cache = layer.new_cache(1)
    operands = *layer.by_token, *layer.others, *cache.memory[0], cache.append([0], [2])
    assert NPU.declines(layer.op, *operands) == "the npu lowering has no kernel for it"
