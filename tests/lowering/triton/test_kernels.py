"""What is particular to the Triton kernels."""

import math
from functools import partial

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import specfx
from specfx.ir import ops
from specfx.ir.comm import transport
from specfx.lowering.triton import kernels, linear, tokens
from tests.support.devices import TRITON_DEVICE, needs_gpu, quiet_interpreter
from tests.support.operands import (
    DTYPES,
    assert_rounded,
    attention_inputs,
    block_inputs,
    dtypes,
    exactly,
    expert_inputs,
    layouts,
    on_device,
    random,
    routings,
    sampler_settings,
    seeds,
    some_logits,
    weight_layouts,
)
from tests.support.targets import CPU, TRITON, few, few_rows

pytestmark = quiet_interpreter
LARGE = 2500 if TRITON_DEVICE == "cpu" else 151_936  # a vocabulary
kernel = TRITON.kernel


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
    exact = ops.ACTIVATIONS[activation](x.double())
    torch.testing.assert_close(actual.double(), exact, rtol=1e-6, atol=1e-6, equal_nan=True)


def assert_attended(actual, ours, theirs, scalars, op=ops.cached_attention):
    """Tensor cores take the weights in the values' dtype, which rounds each term of the sum."""
    theirs = [t.double() if t.is_floating_point() else t for t in theirs]
    magnitudes = [t.abs() if place in (2, 4) else t.clone() for place, t in enumerate(theirs)]
    exact, terms = (op(*each, *scalars) for each in (theirs, magnitudes))
    allowed = torch.finfo(actual.dtype).eps / 2 * (exact.abs() + terms) + 2e-5
    assert ((actual - exact).abs() <= allowed).all()
    for cache in (3, 4):
        torch.testing.assert_close(
            ours[cache].double(), theirs[cache], rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.slow
@few
@given(
    dtypes,
    st.lists(st.tuples(st.integers(0, 300), st.integers(1, 20)), min_size=1, max_size=3),
    st.tuples(
        st.integers(1, 2),
        st.sampled_from([1, 2, 3, 7, 32]),
        st.sampled_from([2, 12, 64, 80]),
        st.sampled_from([5, 64, 96]),
        layouts,
    ),
    st.sampled_from([0, 0, 1, 4, 100]),
    st.sampled_from([0.0, 2.0, 50.0]),
    st.sampled_from([0, 2, 10]),
    seeds,
)
def test_cached_attention_with_and_without_rope(dtype, spans, sizes, window, softcap, turned, seed):
    torch.manual_seed(seed)
    if sizes[1] == 32:  # a program for each token
        spans = [(old, 1 + new % 3) for old, new in spans]
    ours = attention_inputs(dtype, spans, *sizes)
    theirs, scalars = [t.clone() for t in ours], (sizes[2] ** -0.5, window, softcap)
    if turned := min(turned, sizes[2]):
        angles = [random([len(ours[0]), 1, turned], dtype, scale=0.7) for _ in range(2)]
        theirs[:2] = (ops.rope(each, *angles) for each in theirs[:2])
        actual = on_gpu(kernels.rotary_attention, *ours, *scalars, *angles)
    else:
        actual = kernel(ops.cached_attention, *ours, *scalars)
    assert_attended(actual, ours, theirs, scalars)


@pytest.mark.parametrize("dtype", DTYPES)
def test_block_attention(dtype):
    ours = block_inputs(dtype, [(70, 6), (0, 9), (3, 1)])
    theirs = [t.clone() for t in ours]
    actual = kernel(ops.block_attention, *ours, 0.25)
    assert_attended(actual, ours, theirs, [0.25], ops.block_attention)


def test_a_weight_whose_memory_was_freed_is_an_error():
    x, weight = (random([3, 8], torch.float32).to(TRITON_DEVICE) for _ in range(2))
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="out of bounds for storage"):
        kernels.linears(x, [weight], [None])


def test_a_prompt_attends_without_splitting_its_context():
    ours = attention_inputs(torch.bfloat16, [(0, 140), (60, 3)], cache_heads=1)
    theirs = [t.clone() for t in ours]
    assert_attended(kernel(ops.cached_attention, *ours, 0.25, 0, 0.0), ours, theirs, (0.25, 0, 0.0))


@pytest.mark.parametrize("position", [-1, 7, 2**62])
def test_a_position_outside_the_cache_writes_nothing_and_gives_nan(position):
    inputs = attention_inputs(torch.float32, [(2, 2)])
    inputs[-1][1] = position
    out = kernel(ops.cached_attention, *inputs, 1.0, 0, 0.0)
    assert (out[0].isfinite().all(), out[1].isnan().all()) == (True, True)
    assert inputs[3][:, 3:].isnan().all()


@pytest.mark.parametrize("window", [0, 21])
def test_in_a_small_step_a_token_has_the_same_bits_alone_and_among_drafts(window):
    inputs = attention_inputs(torch.bfloat16, [(125, 6), (3, 2)])
    x, weight = random([16, 1100], torch.bfloat16), random([20, 1100], torch.bfloat16)
    attended = kernel(ops.cached_attention, *inputs, 0.25, window, 0.0)
    projected = kernel(ops.linear, x, weight, None)
    for token in (0, 2, 5, 7):
        own = [t if i in (3, 4) else t[token : token + 1] for i, t in enumerate(inputs)]
        alone = kernel(ops.cached_attention, *own, 0.25, window, 0.0)
        assert torch.equal(alone[0], attended[token])
        assert torch.equal(kernel(ops.linear, x[token], weight, None), projected[token])


@few
@given(dtypes, st.integers(0, 5), routings(), st.booleans(), layouts, seeds)
def test_moe_route(dtype, rows, routing, has_bias, layout, seed):
    torch.manual_seed(seed)
    experts, scalars = routing
    logits = random([rows, experts], dtype, layout)
    # Rounded logits tie, and which of them topk takes is not defined.
    bias = random([experts], torch.float32, layout) if has_bias or dtype != torch.float32 else None
    weights, ids = kernel(ops.moe_route, logits, bias, *scalars)
    exact, expected = ops.moe_route(logits, bias, *scalars[:-1], torch.float64)
    assert torch.equal(ids, expected)
    assert weights.dtype == scalars[-1]
    assert_rounded(weights, exact)


@pytest.mark.parametrize("scoring", ops.SCORINGS)
def test_ties_go_to_low_ids_and_logits_that_are_not_finite_still_name_experts(scoring):
    logits = torch.zeros(4, 12)
    logits[0], logits[1, ::2], logits[2] = torch.nan, torch.inf, -torch.inf
    scalars = None, scoring, 3, 3, 2, 0.0, 1.0, torch.float32
    weights, ids = kernel(ops.moe_route, logits, *scalars)
    assert all(len(set(row) & set(range(12))) == 3 for row in ids.tolist())
    assert ids[3].tolist() == [0, 1, 2]
    torch.testing.assert_close(weights, ops.moe_route(logits, *scalars)[0], equal_nan=True)


@pytest.mark.slow
@few
@given(
    dtypes,
    st.integers(0, 7) | st.sampled_from([40, 300]),
    st.tuples(st.integers(1, 4), st.integers(0, 6), st.integers(1, 80), st.integers(1, 80)),
    weight_layouts,
    st.tuples(st.integers(0, 3), st.integers(0, 2)),
    st.booleans(),
    seeds,
)
def test_moe_experts(dtype, count, sizes, layout, place, is_narrow, seed):
    torch.manual_seed(seed)
    x, weights, ids, *stacked = expert_inputs(dtype, count, *sizes, layout, *place)
    weights = weights.to(dtype) if is_narrow else weights
    if dtype != torch.float32:  # sums that are exact in any order are rounded as in eager mode
        for each in (x, *stacked):
            each.mul_(8).round_().div_(8)
    activation = "silu" if dtype == torch.float32 else "relu"
    arguments = x, weights, ids, *stacked, activation, place[0], 9
    actual = kernel(ops.moe_experts, *arguments)
    assert_rounded(actual, ops.moe_experts(*arguments).double(), roundings=2)


def test_idle_experts_and_rows_without_one_play_no_part():
    inputs = x, weights, ids, gate_up, down = expert_inputs(torch.float32, 9, 2, 6, 16, 24)
    ids[ids % 2 == 0], ids[-2:] = 1, -1
    expected = exactly(ops.moe_experts, *inputs, "silu", 0, 6)
    for unused in (gate_up[::2], down[::2], x[-2:], weights[-2:]):
        unused.fill_(torch.nan)
    assert_rounded(kernel(ops.moe_experts, *inputs, "silu", 0, 6), expected)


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
@settings(few, max_examples=6)
@example(size=LARGE, layout="padded", kind="rising", ties=(True, False), seed=1)  # with idle parts
@given(
    st.integers(1, 300) | st.sampled_from([1024, LARGE]),
    layouts,
    st.sampled_from(["plain", "flat", "steep", "tied", "masked", "rising"]),
    st.tuples(st.booleans(), st.booleans()),
    seeds,
)
def test_the_samplers_keep_and_draw_what_the_cpu_kernels_do(dtype, size, layout, kind, ties, seed):
    torch.manual_seed(seed)
    rows = 3 if TRITON_DEVICE == "cpu" else 24
    logits, filters = some_logits(rows, size, dtype, layout, kind), sampler_settings(rows, size)
    before, noise = logits.clone(), torch.randint(-(2**63), 2**63 - 1, (2, rows))
    for op, rest in ((ops.filter_logits, ties), (ops.sample, (*noise, 2**31 - 1 - seed))):
        arguments = logits, *filters, *rest
        assert torch.equal(kernel(op, *arguments), CPU.kernel(op, *arguments))
    assert torch.equal(logits, before)


def test_a_row_that_is_bad_or_has_a_bad_setting_is_flagged():
    logits = torch.randn(5, 1100)
    logits[1, -1], logits[2], logits[3, 1:] = torch.nan, -torch.inf, -torch.inf
    logits[3, 0], top_p = torch.inf, torch.tensor([0.9, 0.9, 0.9, 0.9, 1.5])
    drawn = on_gpu(lambda x, p: specfx.sample(x, 1, 9, p, seed=3, lowering="triton"), logits, top_p)
    assert drawn.tolist() == [specfx.sample(logits[:1], 1, 9, 0.9, seed=3), -1, -1, -1, -1]
    kept = on_gpu(lambda x, p: specfx.filter_logits(x, 9, p, lowering="triton"), logits, top_p)
    torch.testing.assert_close(kept[1:], logits[1:], equal_nan=True)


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
