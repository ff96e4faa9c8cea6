"""What is particular to the Triton kernels."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import specfx
from specfx.ir import ops
from specfx.ir.comm import transport
from specfx.lowering.triton import cuts, kernels, linear, tokens
from tests.support.attending import assert_attended, attention_cases, widened
from tests.support.devices import LARGE_VOCABULARY, TRITON_DEVICE, needs_gpu, quiet_interpreter
from tests.support.operands import (
    DTYPES,
    assert_rounded,
    attention_inputs,
    exactly,
    expert_inputs,
    layouts,
    on_device,
    random,
    sampler_settings,
    seeds,
    some_logits,
)
from tests.support.targets import CPU, TRITON, few_rows

pytestmark = quiet_interpreter
kernel = TRITON.kernel
few = settings(**TRITON.limits)


on_gpu = partial(on_device, TRITON_DEVICE)


depths = st.integers(1, 100) | st.sampled_from([576, 4099])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("depth", "widths"), [(70, (40, 0, 17, 64)), (4500, (9,))])
def test_layers_that_share_a_launch_or_are_split_along_their_depth(dtype, depth, widths):
    x = random([5, depth], dtype)
    weights = [random([width, depth], dtype, scale=depth**-0.5) for width in widths]
    biases = [None if place % 2 else random([n], dtype) for place, n in enumerate(widths)]
    results = on_gpu(kernels.linears, x, weights, biases)
    for result, *layer in zip(results, weights, biases, strict=True):
        assert_rounded(result, exactly(ops.linear, x, *layer))
    chip = linear.chip_of(torch.device(TRITON_DEVICE, 0))
    assert (linear.splits_for(chip, 1, depth) > 1) == (depth > 4096)


def test_a_weight_of_another_depth_is_refused_before_it_is_read():
    with pytest.raises(specfx.ArgumentError, match="does not take the 8 features"):
        on_gpu(kernels.KERNELS[ops.linear].emit, torch.ones(2, 8), torch.ones(3, 4), None)


@pytest.mark.parametrize("activation", ops.ACTIVATIONS)
def test_a_gates_activations_over_their_whole_range(activation):
    extremes = torch.tensor([-1e30, -200, 200, 1e30, torch.nan])
    x = torch.cat([torch.linspace(-100, 100, 4001), extremes])
    actual = on_gpu(linear.activate_in_place, x.clone(), torch.ones_like(x), activation)
    exact = ops.ACTIVATIONS[activation](x.double()).float().double()  # a square overflows
    torch.testing.assert_close(actual.double(), exact, rtol=1e-6, atol=1e-6, equal_nan=True)


@pytest.mark.slow
@settings(few, max_examples=12)
@given(attention_cases(TRITON).filter(lambda case: case[0][4] > 1), st.sampled_from([2, 10]), seeds)
def test_attention_that_applies_rope_itself(case, turned, seed):
    torch.manual_seed(seed)
    sizes, scalars = case
    ours = query, key, *rest = [*attention_inputs(*sizes), *scalars]
    shape = [len(query), 1, min(turned, query.shape[-1])]
    angles = [random(shape, query.dtype, scale=0.7) for _ in range(2)]
    wide = widened([ops.rope(query, *angles), ops.rope(key, *angles), *rest])
    actual = on_gpu(kernels.rotary_attention, *ours, None, False, 0, None, None, *angles)
    assert_attended(TRITON, ops.cached_attention, actual, ours, wide)


def test_a_weight_whose_memory_was_freed_is_an_error():
    x, weight = (random([3, 8], torch.float32).to(TRITON_DEVICE) for _ in range(2))
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="out of bounds for storage"):
        kernels.linears(x, [weight], [None])


@pytest.mark.parametrize("position", [-1, 7, 2**62])
def test_a_position_outside_the_cache_writes_nothing_and_gives_nan(position):
    inputs = attention_inputs(torch.float32, [(2, 2)])
    inputs[-1][1] = position
    out = kernel(ops.cached_attention, *inputs, 1.0, 0, 0.0)
    assert (out[0].isfinite().all(), out[1].isnan().all()) == (True, True)
    assert inputs[3][:, 3:].isnan().all()


def test_in_a_small_step_a_row_of_linear_has_the_same_bits_alone_and_among_drafts():
    x, weight = random([16, 1100], torch.bfloat16), random([20, 1100], torch.bfloat16)
    projected = kernel(ops.linear, x, weight, None)
    for token in (0, 2, 5, 7):
        assert torch.equal(kernel(ops.linear, x[token], weight, None), projected[token])


@pytest.mark.parametrize("scoring", ops.SCORINGS)
def test_ties_go_to_low_ids(scoring):
    arguments = torch.zeros(1, 12), None, scoring, 3, 3, 2, 0.0, 1.0, torch.float32
    weights, ids = kernel(ops.moe_route, *arguments)
    assert ids.tolist() == [[0, 1, 2]]
    torch.testing.assert_close(weights, ops.moe_route(*arguments)[0])


@few
@given(st.sampled_from(kernels.SPLIT_DTYPES), few_rows, depths, st.integers(1, 5), layouts)
def test_a_shard_is_a_ranks_rows_and_then_zeros(dtype, rows, width, size, layout):
    x = random([*rows, width], dtype, layout, scale=9)
    parts = transport.parts_of(x.reshape(math.prod(rows), width), size)
    for rank, part in enumerate(parts):
        shard = on_gpu(tokens.shard_of, x, len(rows), rank, size)
        assert torch.equal(shard, transport.padded(part, len(parts[0])))


@few
@given(st.lists(st.integers(0, 5) | st.just(70), min_size=1, max_size=6), st.booleans(), seeds)
def test_drafts_are_accepted_up_to_the_first_that_differs(counts, is_large, seed):
    torch.manual_seed(seed)
    counts = counts + [1] * 66 * is_large
    drafts = torch.randint(99, (len(counts), max(counts)))
    kept = [int(torch.randint(count + 1, ())) for count in counts]
    chosen = [[*row[:count].tolist(), 7] for row, count in zip(drafts, counts, strict=True)]
    for row, place in zip(chosen, kept, strict=True):
        row[place] += 100
    expected = [[place, row[place]] for row, place in zip(chosen, kept, strict=True)]
    arguments = torch.tensor([t for row in chosen for t in row]), drafts, torch.tensor(counts)
    assert ops.accept_drafts(*arguments).tolist() == expected
    assert on_gpu(kernels.KERNELS[ops.accept_drafts].emit, *arguments).tolist() == expected


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
def test_the_samplers_on_a_row_of_several_parts_of_which_some_are_idle(dtype):
    torch.manual_seed(1)
    rows = 3 if TRITON_DEVICE == "cpu" else 24
    logits = some_logits(rows, LARGE_VOCABULARY, dtype, "padded", "rising")
    filters = sampler_settings(rows, LARGE_VOCABULARY)
    before, noise = logits.clone(), torch.randint(-(2**63), 2**63 - 1, (2, rows))
    for op, rest in ((ops.filter_logits, (True, False)), (ops.sample, (*noise, 2**31 - 2))):
        arguments = logits, *filters, *rest
        assert torch.equal(kernel(op, *arguments), CPU.kernel(op, *arguments))
    assert torch.equal(logits, before)


@pytest.mark.parametrize("spread", [0.0, 0.5])
@pytest.mark.parametrize("favours_high_ids", [False, True])
def test_top_p_on_a_flat_row_leaves_one_program_few_tokens(spread, favours_high_ids):
    logits = spread * torch.randn(1, LARGE_VOCABULARY)
    real = partial(torch.full, [1], dtype=torch.float64)
    filters = real(1), torch.tensor([0]), real(0.9001), real(0)
    arguments = logits, *filters, False, favours_high_ids
    assert torch.equal(kernel(ops.filter_logits, *arguments), ops.filter_logits(*arguments))

    def listed(logits, *filters):
        return cuts.find_cuts(logits, filters, False, favours_high_ids).tallies[0, 0]

    assert 0 < on_gpu(listed, logits, *filters) < LARGE_VOCABULARY / 5


def test_a_row_with_a_bad_setting_is_flagged():
    logits, top_p = torch.randn(2, 1100), torch.tensor([0.9, 1.5])
    drawn = on_gpu(lambda x, p: specfx.sample(x, 1, 9, p, seed=3, lowering="triton"), logits, top_p)
    assert drawn.tolist() == [specfx.sample(logits[:1], 1, 9, 0.9, seed=3), -1]
    kept = on_gpu(lambda x, p: specfx.filter_logits(x, 9, p, lowering="triton"), logits, top_p)
    assert torch.equal(kept[1], logits[1])


@needs_gpu
def test_offsets_beyond_32_bits():
    memory = torch.empty(2**31 + 2**22, dtype=torch.bfloat16, device="cuda")

    def far_apart(tensor):
        strides = (2**31 // (len(tensor) - 1) + 16) // 16 * 16, *tensor[0].contiguous().stride()
        return memory.as_strided(tensor.shape, strides).copy_(tensor)

    def rows(*shape):
        return torch.randn(shape, dtype=torch.bfloat16, device="cuda")

    def on_gpu(tensors):
        return [tensor.cuda() for tensor in tensors]

    filters = on_gpu(sampler_settings(3, 64))
    attention = on_gpu(attention_inputs(torch.bfloat16, [(70, 2)], cache_heads=3))
    mixture = on_gpu(expert_inputs(torch.bfloat16, 9, 2, 3, 32, 16))
    for op, place, arguments in [
        (ops.linear, 1, [rows(3, 64), rows(33, 64), None]),
        (ops.gated_mlp, 3, [rows(3, 64), rows(33, 64), None, rows(33, 64), None, "silu"]),
        (ops.rms_norm, 0, [rows(3, 64), None, 1e-5, 0.0, True]),
        (ops.rope, 0, [rows(3, 64), rows(64), rows(64)]),
        (ops.cached_attention, 3, [*attention, 0.25, 0, 0.0]),
        (ops.moe_experts, 3, [*mixture, "silu", 0, 3]),
        (ops.filter_logits, 0, [rows(3, 64), *filters, False, False]),
    ]:
        expected = kernels.KERNELS[op].emit(*arguments)
        arguments[place] = far_apart(arguments[place])
        assert torch.equal(kernels.KERNELS[op].emit(*arguments), expected), op
